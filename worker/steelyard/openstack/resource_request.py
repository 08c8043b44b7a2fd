"""The resources and traits that one instance requests from Placement, in request groups."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from steelyard.openstack import traits
from steelyard.openstack.numa_topology import compute_pinning_resources, get_thread_policy
from steelyard.openstack.request_spec import RequestGroup, RequestSpec, UnsupportedFeatureError

Query = list[tuple[str, str]]

DISABLED_TRAIT = "COMPUTE_STATUS_DISABLED"
_HYPERTHREADING_TRAIT = "HW_CPU_HYPERTHREADING"
_GROUP_KEY_PATTERN = re.compile(r"(resources|trait)([\w-]{1,64})?:(.*)", re.ASCII)
_NAME_PATTERN = re.compile(r"[A-Z][A-Z0-9_]{0,239}")
_AMOUNT_PATTERN = re.compile(r"\s*\d{1,10}\s*", re.ASCII)


@dataclass
class ResourceRequest:
    """`groups` is keyed by suffix; "" is the group that any of the host's providers may serve."""

    groups: dict[str, RequestGroup] = field(default_factory=dict)
    group_policy: str | None = None
    same_subtree: list[list[str]] = field(default_factory=list)
    root_required: set[str] = field(default_factory=set)
    root_forbidden: set[str] = field(default_factory=set)

    def ensure_group(self, suffix: str = "") -> RequestGroup:
        return self.groups.setdefault(suffix, RequestGroup(requester_id=suffix))

    def sum_resources(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for group in self.groups.values():
            total.update(group.resources)
        return dict(total)

    def collect_required_traits(self) -> set[str]:
        return {trait for group in self.groups.values() for trait in group.required_traits}

    def has_only_resources(self) -> bool:
        """Return whether free capacity is the only constraint: no traits, aggregates or suffixed groups."""
        return self.groups == {"": RequestGroup(requester_id="", resources=self.sum_resources())}

    def build_query(self) -> Query:
        """Return the parameters of GET /allocation_candidates, except `root_required`."""
        query = [
            pair for suffix, group in self.groups.items() for pair in _iter_group_parameters(suffix, group)
        ]
        query += [("same_subtree", ",".join(suffixes)) for suffixes in self.same_subtree]
        return [*query, ("group_policy", self.group_policy or "none")]


def build_resource_request(
    spec: RequestSpec, service_version: int, *, translate_pinning: bool = True
) -> ResourceRequest:
    """Translate `spec` for a cloud whose oldest nova-compute has `service_version`.

    Without `translate_pinning`, `hw:cpu_policy` is ignored and all CPUs are VCPU: Nova's fallback query
    for hosts that pin CPUs but report no PCPU inventory.
    """
    params, unreported_traits = spec.request_level_params, traits.find_unreported_traits(service_version)
    resource_request = ResourceRequest(
        same_subtree=params.same_subtree,
        root_required={*params.root_required, *traits.iter_root_traits(spec)} - unreported_traits,
        root_forbidden={*params.root_forbidden, DISABLED_TRAIT},
    )
    _add_extra_specs(resource_request, spec.flavor.extra_specs)
    if translate_pinning:
        _add_pinning(resource_request, spec)
    for group in spec.requested_resources or ():
        if not group.requester_id or group.requester_id in resource_request.groups:
            raise UnsupportedFeatureError("a request group without a unique requester_id")
        resource_request.groups[group.requester_id] = group
    _add_flavor_resources(resource_request, spec)
    resource_request.ensure_group().required_traits.update(
        set(traits.iter_provider_traits(spec)) - unreported_traits
    )
    if destination := spec.requested_destination:
        resource_request.ensure_group().aggregates += [
            entry.split(",") for entry in destination.aggregates or ()
        ]
        resource_request.ensure_group().forbidden_aggregates.update(destination.forbidden_aggregates or ())
    _drop_empty_groups(resource_request)
    if not resource_request.sum_resources():
        raise UnsupportedFeatureError("a flavor that requests no resources")
    for name in (
        *resource_request.sum_resources(),
        *resource_request.collect_required_traits(),
        *resource_request.root_required,
    ):
        _validate_name(name)
    return resource_request


def format_traits_parameter(required: Iterable[str], forbidden: Iterable[str]) -> str:
    return ",".join([*sorted(required), *sorted(f"!{trait}" for trait in forbidden)])


def build_aggregates_query(suffix: str, required: Iterable[Iterable[str]], forbidden: Iterable[str]) -> Query:
    values = ["in:" + ",".join(sorted(alternatives)) for alternatives in required]
    if forbidden_uuids := ",".join(sorted(forbidden)):
        values.append(f"!in:{forbidden_uuids}")
    return [(f"member_of{suffix}", value) for value in values]


def _add_extra_specs(resource_request: ResourceRequest, extra_specs: dict[str, str]) -> None:
    for key, value in extra_specs.items():
        if key == "group_policy" and value in ("none", "isolate"):
            resource_request.group_policy = value
        elif match := _GROUP_KEY_PATTERN.fullmatch(key):
            key_prefix, suffix, name = match.groups("")
            _validate_name(name)
            group = resource_request.ensure_group(suffix)
            if key_prefix == "resources" and _AMOUNT_PATTERN.fullmatch(value):
                group.resources[name] = int(value)
            elif key_prefix == "trait" and value in ("required", "forbidden"):
                (group.required_traits if value == "required" else group.forbidden_traits).add(name)
            else:
                raise UnsupportedFeatureError(f"this value of {key}")
    if len(resource_request.groups.keys() - {""}) > 1 and not resource_request.group_policy:
        raise UnsupportedFeatureError("several resource groups without a group_policy")


def _add_pinning(resource_request: ResourceRequest, spec: RequestSpec) -> None:
    group, thread_policy = resource_request.ensure_group(), get_thread_policy(spec)
    group.resources.update(compute_pinning_resources(spec))
    if thread_policy == "require":
        group.required_traits.add(_HYPERTHREADING_TRAIT)
    elif thread_policy == "isolate":
        group.forbidden_traits.add(_HYPERTHREADING_TRAIT)


def _add_flavor_resources(resource_request: ResourceRequest, spec: RequestSpec) -> None:
    """Add the flavor's amounts, except for classes that a group already names, even with 0."""
    flavor, overridden_resources = spec.flavor, resource_request.sum_resources()
    root_gb = 0 if spec.is_bfv else flavor.root_gb or 0
    disk_gb = root_gb + (flavor.ephemeral_gb or 0) + math.ceil(flavor.swap / 1024)
    amounts = {"VCPU": flavor.vcpus, "MEMORY_MB": flavor.memory_mb, "DISK_GB": disk_gb}
    if "PCPU" in overridden_resources:
        del amounts["VCPU"]
    pmem_labels = filter(None, map(str.strip, flavor.extra_specs.get("hw:pmem", "").split(",")))
    amounts |= Counter(
        "CUSTOM_PMEM_NAMESPACE_" + re.sub(r"[^0-9A-Z]+", "_", label.upper()) for label in pmem_labels
    )
    resource_request.ensure_group().resources.update(
        {name: amount for name, amount in amounts.items() if name not in overridden_resources}
    )
    if traits.uses_memory_encryption(spec):
        resource_request.ensure_group().resources["MEM_ENCRYPTION_CONTEXT"] = 1


def _drop_empty_groups(resource_request: ResourceRequest) -> None:
    for suffix, group in list(resource_request.groups.items()):
        group.resources = {name: amount for name, amount in group.resources.items() if amount}
        if group == RequestGroup(requester_id=suffix):
            del resource_request.groups[suffix]


def _validate_name(name: str) -> None:
    """Reject a `name` that could alter the query syntax, such as one with `,` or `!`."""
    if not _NAME_PATTERN.fullmatch(name):
        raise UnsupportedFeatureError(
            "a trait or resource class name with characters other than A-Z, 0-9 and underscores"
        )


def _iter_group_parameters(suffix: str, group: RequestGroup) -> Iterator[tuple[str, str]]:
    values = {
        "resources": ",".join(f"{name}:{amount}" for name, amount in sorted(group.resources.items())),
        "required": format_traits_parameter(group.required_traits, group.forbidden_traits),
        "in_tree": group.in_tree,
    }
    yield from ((key + suffix, value) for key, value in values.items() if value)
    yield from build_aggregates_query(suffix, group.aggregates, group.forbidden_aggregates)
