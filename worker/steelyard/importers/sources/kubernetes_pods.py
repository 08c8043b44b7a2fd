"""Reads a pod's resource requests and placement constraints."""

from collections import Counter
from decimal import Decimal
from typing import Any

from steelyard.formats.text import prefix_errors
from steelyard.importers import exports as records
from steelyard.importers.exports import Exports, ServerGroup
from steelyard.importers.sources.kubernetes_gpus import parse_hami_uses
from steelyard.importers.sources.kubernetes_objects import (
    ZONE_LABEL,
    Pod,
    PodAffinityTerm,
    PodSpec,
    Requirements,
    convert_resources,
)
from steelyard.messages.fleet_file import FleetGroup
from steelyard.messages.placing import Scope

_SCOPE_BY_TOPOLOGY_KEY: dict[str, Scope] = {"kubernetes.io/hostname": "host", ZONE_LABEL: "zone"}
# Plans keep an instance's architecture, and pinned_zone covers the zone.
_HANDLED_SELECTOR_KEYS = {ZONE_LABEL, "kubernetes.io/arch", "kubernetes.io/os"}


def read_pod(pod: Pod, exports: Exports) -> None:
    metadata, spec = pod.metadata, pod.spec
    qualified_name = f"{metadata.namespace}/{metadata.name}"
    if pod.status.phase in ("Succeeded", "Failed"):
        return
    if not spec.node_name:
        exports.notes.add_note("Skipped pods that are not scheduled", qualified_name)
        return
    # A static pod is owned by its node.
    is_movable = not any(owner.kind in ("DaemonSet", "Node") for owner in metadata.owner_references or ())
    terms = spec.affinity.pod_anti_affinity.required or []
    group = _read_anti_affinity(pod, terms[0], exports) if terms and is_movable else None
    has_ignored_constraints = bool(
        spec.node_selector.keys() - _HANDLED_SELECTOR_KEYS
        or spec.affinity.node_affinity.required
        or spec.affinity.pod_affinity.required
        or len(terms) > bool(group)
        or any(item.get("whenUnsatisfiable") == "DoNotSchedule" for item in spec.topology_spread_constraints)
    )
    if has_ignored_constraints and is_movable:
        exports.notes.add_assumption(
            "Plans ignore the node selectors, affinities or spread constraints of", qualified_name
        )
    if spec.resource_claims:
        exports.dra_consumers[metadata.uid or qualified_name] = qualified_name
    may_be_zonal = has_ignored_constraints or any(
        "persistentVolumeClaim" in volume for volume in spec.volumes
    )
    with prefix_errors(qualified_name[:160]):
        record = records.Pod(
            spec.node_name,
            metadata.namespace,
            metadata.name,
            _compute_requests(spec),
            parse_hami_uses(metadata),
            is_movable,
            group,
            pinned_zone=spec.node_selector.get(ZONE_LABEL, None if may_be_zonal else ""),
        )
    exports.store_item(exports.pods, metadata.uid or qualified_name, record)


def _compute_requests(spec: PodSpec) -> dict[str, Decimal]:
    """Compute the requests that kube-scheduler charges: the peak over startup and steady state."""
    running: Counter[Any] = Counter()
    startup_peak: Counter[Any] = Counter()
    for container in spec.init_containers:
        with_container = running + Counter(_convert_requests(container.resources))
        startup_peak |= with_container
        if container.restart_policy == "Always":  # A sidecar keeps running.
            running = with_container
    for container in spec.containers:
        running += Counter(_convert_requests(container.resources))
    requests = Counter({**(running | startup_peak), **convert_resources(spec.resources.requests)})
    return {
        name: Decimal(amount)
        for name, amount in (requests + Counter(convert_resources(spec.overhead))).items()
    }


def _convert_requests(requirements: Requirements) -> dict[str, Decimal]:
    """A request defaults to its limit."""
    return convert_resources((requirements.limits or {}) | (requirements.requests or {}))


def _read_anti_affinity(pod: Pod, term: PodAffinityTerm, exports: Exports) -> str | None:
    """Return the group for `term`, if it keeps apart the pods that have some of this pod's own labels."""
    labels = dict(term.label_selector.match_labels)
    for expression in term.label_selector.match_expressions:
        match expression:
            case {"key": str(key), "operator": "In", "values": [str(value)]}:
                labels[key] = value
            case _:
                return None
    scope = _SCOPE_BY_TOPOLOGY_KEY.get(term.topology_key)
    if not (scope and labels and labels.items() <= (pod.metadata.labels or {}).items()):
        return None
    name = ",".join(f"{key}={value}" for key, value in sorted(labels.items()))[:200] + f"@{scope}"
    exports.groups[name] = ServerGroup(FleetGroup(name, "anti-affinity", scope))
    return name
