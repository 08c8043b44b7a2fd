"""Nova's filters, each as a function from a request to host predicates."""

from collections.abc import Callable, Iterable, Iterator

from steelyard.nova.capabilities import iter_capability_predicates, iter_image_predicates
from steelyard.nova.hardware import has_free_hardware
from steelyard.nova.hint_filters import iter_cidr_predicates, iter_query_predicates
from steelyard.nova.host_state import HostState
from steelyard.nova.predicate import HostPredicate, create_predicate
from steelyard.nova.settings import Settings
from steelyard.openstack.extra_specs_ops import matches_extra_spec
from steelyard.openstack.request_spec import RequestSpec

TENANT_KEY = "filter_tenant_id"
_AGGREGATE_SCOPE = "aggregate_instance_extra_specs:"


def is_service_active(host: HostState) -> bool:
    return host.is_active


def iter_aggregate_spec_predicates(spec: RequestSpec, settings: Settings) -> Iterator[HostPredicate]:
    for key, requirement in spec.flavor.extra_specs.items():
        if key.startswith(_AGGREGATE_SCOPE) or ":" not in key:
            yield create_predicate(
                "has_aggregate_metadata",
                has_aggregate_metadata,
                key.removeprefix(_AGGREGATE_SCOPE),
                requirement,
            )


def has_aggregate_metadata(host: HostState, key: str, requirement: str) -> bool:
    return any(matches_extra_spec(value, requirement) for value in host.get_metadata_items(key))


def allows_tenant(host: HostState, project_id: str) -> bool:
    keys = [key for key in host.get_metadata_keys() if key.startswith(TENANT_KEY)]
    return not keys or any(project_id in host.get_metadata_items(key) for key in keys)


def allows_metadata_value(host: HostState, key: str, value: str | None) -> bool:
    """Return whether the host's aggregates list `value` under `key`, or do not set `key`."""
    allowed_values = host.get_metadata_items(key)
    return not allowed_values or value in allowed_values


def iter_aggregate_image_predicates(spec: RequestSpec, settings: Settings) -> Iterator[HostPredicate]:
    image_properties = tuple(
        (key, str(value))
        for key, value in sorted(spec.image_properties.items())
        if value and key.startswith(settings.image_isolation_prefix)
    )
    yield create_predicate("welcomes_image", allows_image, image_properties)


def allows_image(host: HostState, image_properties: tuple[tuple[str, str], ...]) -> bool:
    return not host.aggregates or all(
        allows_metadata_value(host, key, value) for key, value in image_properties
    )


def iter_isolated_host_predicates(spec: RequestSpec, settings: Settings) -> Iterator[HostPredicate]:
    if spec.image and spec.image.id in settings.isolated_images:
        yield create_predicate("is_isolated", matches_isolation, settings.isolated_hosts, True)
    elif settings.restrict_isolated_hosts:
        yield create_predicate("is_isolated", matches_isolation, settings.isolated_hosts, False)


def matches_isolation(host: HostState, isolated_hosts: frozenset[str], requires_isolation: bool) -> bool:
    return (host.node.host in isolated_hosts) == requires_isolation


def has_metrics(host: HostState, names: frozenset[str]) -> bool:
    return names <= host.node.metrics.keys()


def is_below_instance_limit(host: HostState, limit: int, by_aggregate: bool) -> bool:
    return host.num_instances < (
        _get_min_aggregate_limit(host, "max_instances_per_host", limit) if by_aggregate else limit
    )


def is_below_io_ops_limit(host: HostState, limit: int, by_aggregate: bool) -> bool:
    return host.num_io_ops < (
        _get_min_aggregate_limit(host, "max_io_ops_per_host", limit) if by_aggregate else limit
    )


def _get_min_aggregate_limit(host: HostState, key: str, default: int) -> int:
    try:
        return min(map(int, host.get_metadata_values(key)), default=default)
    except ValueError:
        return default


FILTERS: dict[str, Callable[[RequestSpec, Settings], Iterable[HostPredicate]]] = {
    "ComputeFilter": lambda spec, settings: [create_predicate("is_serving", is_service_active)],
    "ComputeCapabilitiesFilter": iter_capability_predicates,
    "ImagePropertiesFilter": iter_image_predicates,
    "AggregateInstanceExtraSpecsFilter": iter_aggregate_spec_predicates,
    "AggregateImagePropertiesIsolation": iter_aggregate_image_predicates,
    "AggregateMultiTenancyIsolation": lambda spec, settings: [
        create_predicate("welcomes_tenant", allows_tenant, spec.project_id)
    ],
    "AggregateTypeAffinityFilter": lambda spec, settings: [
        create_predicate("welcomes", allows_metadata_value, "instance_type", spec.flavor.name)
    ],
    "JsonFilter": iter_query_predicates,
    "SimpleCIDRAffinityFilter": iter_cidr_predicates,
    "IsolatedHostsFilter": iter_isolated_host_predicates,
    "MetricsFilter": lambda spec, settings: [
        create_predicate("reports_metrics", has_metrics, settings.required_metrics)
    ],
    "NumInstancesFilter": lambda spec, settings: [
        create_predicate("has_few_instances", is_below_instance_limit, settings.max_instances, False)
    ],
    "AggregateNumInstancesFilter": lambda spec, settings: [
        create_predicate("has_few_instances", is_below_instance_limit, settings.max_instances, True)
    ],
    "IoOpsFilter": lambda spec, settings: [
        create_predicate("has_few_io_ops", is_below_io_ops_limit, settings.max_io_ops, False)
    ],
    "AggregateIoOpsFilter": lambda spec, settings: [
        create_predicate("has_few_io_ops", is_below_io_ops_limit, settings.max_io_ops, True)
    ],
}
# These depend on this process's recent claims, which another service may have released.
CLAIM_DEPENDENT_PREDICATES = {has_free_hardware, is_below_instance_limit, is_below_io_ops_limit}
