"""Sends the same requests to nova-scheduler and the replacement. Nova's weights come from its log."""

import re
from collections import Counter
from functools import partial

import pytest

from tests.benchmarks import nova_peer as peer
from tests.benchmarks.nova_schedulers import get_log_path, run_nova_scheduler, run_steelyard_scheduler
from tests.nova_integration.heterogeneous_hosts import IDENTICAL_HOSTS, load_compute_host
from tests.nova_integration.placement_api import call_placement, get_allocations, get_selection_allocations
from tests.nova_integration.varied_requests import generate_numa_request, generate_request

REQUEST_COUNT = 200
DEFAULT_CONFIG = """
[DEFAULT]
debug = true
[filter_scheduler]
enabled_filters = ComputeFilter,ComputeCapabilitiesFilter,ImagePropertiesFilter,
    ServerGroupAntiAffinityFilter,ServerGroupAffinityFilter"""
ALL_FILTERS_CONFIG = f"""{DEFAULT_CONFIG},
    AggregateInstanceExtraSpecsFilter,AggregateImagePropertiesIsolation,AggregateMultiTenancyIsolation,
    AggregateTypeAffinityFilter,AggregateNumInstancesFilter,AggregateIoOpsFilter,IsolatedHostsFilter,
    MetricsFilter,SameHostFilter,DifferentHostFilter,PciPassthroughFilter,NUMATopologyFilter,
    JsonFilter,SimpleCIDRAffinityFilter
isolated_hosts = host00036
pci_in_placement = true
cpu_weight_multiplier = 0.5
num_instances_weight_multiplier = -0.25
soft_affinity_weight_multiplier = 3
[metrics]
weight_setting = cpu.percent=-1.0
[scheduler]
max_attempts = 4
limit_tenants_to_placement_aggregate = true
enable_isolated_aggregate_filtering = true
query_placement_for_image_type_support = true
image_metadata_prefilter = true
"""
NUMA_CONFIG = f"{DEFAULT_CONFIG},PciPassthroughFilter,NUMATopologyFilter"
SMALL_PAGES_OUTCOME = "Nova 29 lets a pinned guest overcommit small pages"


def iter_responses(conductor, generate, seeds):
    """Yield each request's description, request id, selections (or None) and the hosts that it filled."""
    from nova.exception import NoValidHost

    for seed in seeds:
        (spec, instances), description = generate(conductor, seed)
        context, full_hosts = conductor.client.create_context(), set()
        try:
            selections = conductor.api.select_destinations(context, spec, instances, True, True)
        except NoValidHost:
            selections = None
            assert not conductor.get_allocated_instances(instances), description
        else:
            for instance, (selection, *_) in zip(instances, selections, strict=True):
                expected_allocations = (
                    {} if description["kind"] == "rebuild" else get_selection_allocations(selection)
                )
                assert get_allocations(conductor.stack, instance) == expected_allocations, description
            full_hosts = {row[0].service_host for row in selections[:-1] if is_full(conductor.stack, row[0])}
            conductor.delete_instances(instances, selections)
        yield description, context.request_id, selections, full_hosts


def can_computes_claim(stack, spec, selections):
    """Return whether nova-compute would claim one instance for each of `selections`, in turn."""
    hosts = {name: load_compute_host(stack, name) for name in {item.service_host for item in selections}}
    return all(
        hosts[item.service_host].claim_hardware(
            spec.numa_topology, spec.pci_requests, item.limits.numa_topology
        )
        for item in selections
    )


def may_overcommit_small_pages(spec):
    """Return whether this Nova ignores the used small pages of a cell when it fits `spec`."""
    cell = spec.numa_topology and spec.numa_topology.cells[0]
    is_pinned = cell and cell.cpu_policy in ("dedicated", "mixed")
    return peer.get_nova_release() == 29 and is_pinned and not cell.pagesize


def describe_limits(selection):
    if limits := selection.limits.numa_topology:
        metadata = limits.network_metadata
        return limits.cpu_allocation_ratio, limits.ram_allocation_ratio, metadata.physnets, metadata.tunneled
    return None


def is_full(stack, selection):
    resources = ",".join(f"{name}:{amount}" for name, amount in sum_resources(selection).items())
    query = f"resources={resources}&in_tree={selection.compute_node_uuid}"
    return not call_placement(stack, "GET", f"/allocation_candidates?{query}")["allocation_requests"]


def parse_weights(log):
    """Return, by request id, the host weights of each weighing pass in Nova's debug `log`."""
    weights_by_request = {}
    for request_id, weighed_hosts in re.findall(r"\[None (req-\S+) .*?\] Weighed \[(.*)", log):
        pairs = re.findall(r"host: \((\w+),.*?weight: ([-+.\de]+)", weighed_hosts)
        weights_by_request.setdefault(request_id, []).append({host: float(weight) for host, weight in pairs})
    return weights_by_request


def sum_resources(selection):
    amounts = {} if selection.allocation_request == "null" else get_selection_allocations(selection)
    return sum(map(Counter, amounts.values()), Counter())


def compare_selections(nova_rows, steelyard_rows, weights, full_hosts):
    if nova_rows is None or steelyard_rows is None:
        return "both refuse" if nova_rows is steelyard_rows else "DIFFERENT: one refuses"
    for nova_row, steelyard_row, weight_by_host in zip(nova_rows, steelyard_rows, weights, strict=False):
        expected, actual = nova_row[0], steelyard_row[0]
        if sum_resources(expected) != sum_resources(actual):
            return "DIFFERENT: amounts"
        if expected.service_host != actual.service_host:
            # Nova tries only a host's first candidate, so once one GPU is full it leaves that host.
            is_on_child_provider = (
                len(get_selection_allocations(actual)) > 1 and steelyard_row is not steelyard_rows[0]
            )
            if (
                is_on_child_provider
                and weight_by_host.get(actual.service_host, 0) > weight_by_host[expected.service_host]
            ):
                return "a host that Nova weighs higher, on its second GPU"
            # The later instances are then placed on different fleets.
            has_equal_weight = weight_by_host.get(actual.service_host) == pytest.approx(
                weight_by_host[expected.service_host], abs=1e-7
            )
            if has_equal_weight:
                return "a host of equal weight"
            earlier_hosts = {
                row[0].service_host for row in steelyard_rows[: steelyard_rows.index(steelyard_row)]
            }
            is_rescaled = (
                full_hosts & earlier_hosts & weight_by_host.keys() and actual.service_host in weight_by_host
            )
            return (
                "another host, since Nova still weighs one that filled up"
                if is_rescaled
                else "DIFFERENT: host"
            )
        compared_fields = (
            "compute_node_uuid",
            "nodename",
            "cell_uuid",
            "availability_zone",
            "allocation_request_version",
        )
        if any(getattr(expected, field) != getattr(actual, field) for field in compared_fields):
            return "DIFFERENT: fields"
        if describe_limits(expected) != describe_limits(actual):
            return "DIFFERENT: limits"
    if len(steelyard_rows) == 1:
        expected, actual = (
            [weights[0].get(selection.service_host) for selection in rows[0]]
            for rows in (nova_rows, steelyard_rows)
        )
        if actual != pytest.approx(expected, abs=1e-7):
            return "DIFFERENT: alternates"
    return "the same hosts"


def compare_with_nova(stack, conductor, config, generate, steelyard_responses, **options):
    """Send Nova the requests of `steelyard_responses`, and return the outcomes. Both are by seed."""
    with run_nova_scheduler(stack, config, **options):
        nova_responses = list(iter_responses(conductor, generate, steelyard_responses))
    weights, outcomes = parse_weights(get_log_path(stack, "nova").read_text()), {}
    for seed, (description, request_id, nova_rows, _) in zip(
        steelyard_responses, nova_responses, strict=True
    ):
        _, _, steelyard_rows, full_hosts = steelyard_responses[seed]
        assert len(weights.get(request_id, ())) >= len(nova_rows or ()), "Nova's log lacks its weights"
        outcomes[seed] = compare_selections(nova_rows, steelyard_rows, weights.get(request_id), full_hosts)
        if outcomes[seed].startswith("DIFFERENT"):
            hosts = [
                rows and [[selection.service_host for selection in row] for row in rows]
                for rows in (nova_rows, steelyard_rows)
            ]
            print(f"{outcomes[seed]}, seed {seed} {description}: Nova {hosts[0]}, Steelyard {hosts[1]}")
    return outcomes


def fetch_steelyard_responses(stack, conductor, config, generate):
    with run_steelyard_scheduler(stack, config):
        return dict(enumerate(iter_responses(conductor, generate, range(REQUEST_COUNT))))


def list_differing_seeds(outcomes):
    return [seed for seed, outcome in outcomes.items() if outcome.startswith("DIFFERENT")]


def assert_agreement(outcomes, capsys):
    outcome_counts = Counter(outcomes.values())
    with capsys.disabled():
        print(f"\n{dict(outcome_counts)}")
    assert not list_differing_seeds(outcomes)
    assert REQUEST_COUNT * 0.1 <= outcome_counts["both refuse"] <= REQUEST_COUNT * 0.5
    agreed_count = outcome_counts["the same hosts"] + outcome_counts["both refuse"]
    assert agreed_count >= (REQUEST_COUNT - outcome_counts[SMALL_PAGES_OUTCOME]) * 0.95


@pytest.mark.parametrize(
    "config", [DEFAULT_CONFIG, ALL_FILTERS_CONFIG], ids=["default_filters", "all_filters"]
)
def test_random_requests_match_nova_responses(stack, conductor, config, capsys):
    responses = fetch_steelyard_responses(stack, conductor, config, generate_request)
    assert_agreement(compare_with_nova(stack, conductor, config, generate_request, responses), capsys)


def test_numa_requests_match_nova_except_where_it_reuses_a_fitted_topology(stack, conductor, capsys):
    responses = fetch_steelyard_responses(stack, conductor, NUMA_CONFIG, generate_numa_request)
    specs = {seed: generate_numa_request(conductor, seed)[0][0] for seed in responses}
    for seed, (description, _, rows, _) in responses.items():
        if rows:
            assert can_computes_claim(stack, specs[seed], [*(row[0] for row in rows), *rows[-1][1:]]), (
                description
            )
    compare_responses = partial(compare_with_nova, stack, conductor, NUMA_CONFIG, generate_numa_request)
    outcomes = compare_responses(responses)
    corrected_outcomes = compare_responses(
        {seed: responses[seed] for seed in list_differing_seeds(outcomes)},
        module="tests.nova_integration.corrected_scheduler",
    )
    for seed, outcome in corrected_outcomes.items():
        if not outcome.startswith("DIFFERENT"):
            outcomes[seed] = f"{outcome} once Nova is corrected ({outcomes[seed]})"
        elif may_overcommit_small_pages(specs[seed]):
            outcomes[seed] = SMALL_PAGES_OUTCOME
    assert_agreement(outcomes, capsys)


@pytest.mark.skipif(peer.get_nova_release() == 29, reason="the weigher is newer than this release")
def test_image_properties_weigher_matches_nova(stack, conductor):
    config = f"{DEFAULT_CONFIG}\nimage_props_weight_multiplier = 2.5\n[scheduler]\nmax_attempts = 8"

    def list_rankings():
        rankings = []
        for image in ({"os_distro": "debian"}, {"os_distro": "windows"}, {"hw_architecture": "aarch64"}):
            request = conductor.build_request(image=image, ignore_hosts=IDENTICAL_HOSTS[:1])
            selections = conductor.select_destinations(request)
            conductor.delete_instances(request[1], selections)
            rankings.append([selection.service_host for selection in selections[0]])
        return rankings

    with run_nova_scheduler(stack, config):
        expected = list_rankings()
    with run_steelyard_scheduler(stack, config):
        assert list_rankings() == expected
    assert expected[0] != expected[1]
