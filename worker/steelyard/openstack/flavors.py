"""Translates a flavor into the fields of a Steelyard request."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from steelyard.openstack.numa_topology import build_guest_topology, build_numa_request
from steelyard.openstack.request_spec import Flavor, RequestGroup, RequestSpec
from steelyard.openstack.resource_request import DISABLED_TRAIT, build_resource_request
from steelyard.openstack.traits import estimate_service_version

_UNTRANSLATED_KEY_PATTERN = re.compile(r"capabilities:|accel:|hw:maxphysaddr_bits")


class FlavorRequirements(NamedTuple):
    # The amounts that Placement allocates, summed over the request groups.
    resources: dict[str, int]
    required_traits: set[str]
    forbidden_traits: set[str]
    # The request's `numa` field, if the flavor has a NUMA topology.
    numa: dict[str, Any] | None
    # The request's `resources` when it also has `numa`: without the PCPU that `isolate_emulator` adds.
    numa_resources: dict[str, int]
    # Keys of the extra specs that constrain placement in Nova and have no equivalent in a request.
    untranslated_specs: list[str]
    # The request groups, which show the traits that the provider of each amount must have.
    groups: list[RequestGroup]


def translate_flavor(
    flavor: Flavor,
    *,
    is_bfv: bool = False,
    host_traits: Collection[str] = (),
    has_pcpu_inventory: bool = True,
) -> FlavorRequirements:
    """Return what `flavor` requires of a host, except for PCI aliases and aggregate metadata.

    `is_bfv` omits the root disk. `host_traits` is the union of the hosts' traits, which shows the Nova
    release. Without `has_pcpu_inventory`, pinned CPUs are allocated as VCPU, as in Nova's fallback query.
    Raises InvalidRequest if an extra spec is malformed.
    """
    spec = RequestSpec(flavor, project_id="", is_bfv=is_bfv)
    request = build_resource_request(
        spec, estimate_service_version(host_traits), translate_pinning=has_pcpu_inventory
    )
    resources, pci_policy = request.sum_resources(), flavor.extra_specs.get("hw:pci_numa_affinity_policy")
    untranslated_specs = list(filter(_UNTRANSLATED_KEY_PATTERN.match, flavor.extra_specs))
    numa, numa_resources = None, dict(resources)
    if topology := build_guest_topology(spec):
        if "PCPU" not in resources and any(cell.pcpuset for cell in topology.cells):
            untranslated_specs.append("hw:cpu_policy")
        else:
            numa = build_numa_request(topology, pci_policy)
            if numa.get("isolate_emulator"):
                numa_resources["PCPU"] -= 1
            if pci_policy == "socket":
                untranslated_specs.append("hw:pci_numa_affinity_policy")
    forbidden_traits = request.root_forbidden.union(
        *(group.forbidden_traits for group in request.groups.values())
    )
    return FlavorRequirements(
        resources,
        request.root_required | request.collect_required_traits(),
        forbidden_traits - {DISABLED_TRAIT},
        numa,
        numa_resources,
        untranslated_specs,
        list(request.groups.values()),
    )
