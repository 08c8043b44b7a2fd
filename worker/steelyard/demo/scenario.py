"""The demo's steps. Every figure that they print comes from the scheduler."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from steelyard.agent.simulation import require_synthetic_fleet
from steelyard.agent.synthetic_hosts import generate_hosts
from steelyard.client.base import Client
from steelyard.demo.packing import POLICY_CONFIGS, fill_hosts
from steelyard.demo.workload import (
    APP,
    DATABASE,
    INFERENCE,
    INSTANCE_PROFILES,
    InstanceProfile,
    generate_arrivals,
)
from steelyard.messages.errors import Conflict, NotFound, NoValidHost
from steelyard.messages.placing import Explanation, Selection, Selections
from steelyard.messages.reports import HostReport, ListedInstance

HOST_COUNT = 60
_COMPARISON_HOST_COUNT = 10
# Beyond the largest fleet that `agent --simulate` can number, so that its hosts are never touched.
FIRST_LIVE_HOST_INDEX = 900_001


def generate_demo_hosts(start_index: int = 1) -> list[HostReport]:
    hosts = generate_hosts(HOST_COUNT, seed=7, gpu_share=0.1)
    return [replace(host, name=f"sim-{index:05}") for index, host in enumerate(hosts, start_index)]


async def require_simulated_fleet(client: Client) -> None:
    """Raise unless the fleet has hosts, all synthetic. An empty fleet may be a new production fleet."""
    await require_synthetic_fleet(client)
    if not (await client.get_status()).hosts:
        raise Conflict(
            "this fleet has no hosts yet, so it may be a real one; "
            "if it is a trial, start `steelyard agent --simulate 20` first"
        )


@asynccontextmanager
async def register_temporary_hosts(client: Client, hosts: Sequence[HostReport]) -> AsyncIterator[None]:
    """Register `hosts`, and on exit remove them with their claims and build failures."""
    await _remove_hosts(client, hosts)  # A killed run may have left them.
    try:
        await asyncio.gather(*(client.send("report_host", host) for host in hosts))
        await asyncio.gather(*(client.set_host(name=host.name, enabled=True) for host in hosts))
        yield
    finally:
        await _remove_hosts(client, hosts)


async def _remove_hosts(client: Client, hosts: Sequence[HostReport]) -> None:
    async def remove_host(name: str) -> None:
        with suppress(NotFound):
            await client.remove_host(name=name, force=True)

    await asyncio.gather(*(remove_host(host.name) for host in hosts))


class Heading(NamedTuple):
    text: str


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]


DemoOutput = Heading | str | Table | Explanation | Selections


class DemoScenario:
    """Runs the steps. With `force_demo_hosts`, requests use only `hosts`, not the fleet's others."""

    def __init__(
        self,
        client: Client,
        hosts: Sequence[HostReport],
        show_output: Callable[[DemoOutput], None],
        *,
        force_demo_hosts: bool,
    ) -> None:
        self._client = client
        self._hosts = hosts
        self._show_output = show_output
        self._host_constraints: dict[str, Any] = (
            {"force_hosts": [host.name for host in hosts]} if force_demo_hosts else {}
        )

    async def run_steps(self) -> None:
        steps = {
            "Placing a workload": self._place_workload,
            "Explaining a selection": self._explain_selection,
            "A failed build penalizes its host": self._show_build_failure,
            "Anti-affinity and GPU sharing": self._show_placement_rules,
            "A rejection names its cause": self._show_rejection,
            "Packing strands less capacity": self._compare_policies,
        }
        for step_number, (title, step) in enumerate(steps.items(), 1):
            self._show_output(Heading(f"{step_number}. {title}"))
            try:
                await step()
            except NoValidHost as error:
                self._show_output(f"Refused: {error}")

    async def _place_workload(self) -> None:
        zones = {host.zone for host in self._hosts}
        device_count = sum(len(host.devices) for host in self._hosts)
        self._show_output(
            f"{len(self._hosts)} synthetic hosts of mixed generations, in {len(zones)} zones, with "
            f"{device_count} GPUs."
        )
        requests = generate_arrivals()
        selections = await asyncio.gather(*(self._try_place_instance(*request) for request in requests))
        placed_counts = Counter(
            instance_profile.name
            for (_, instance_profile), selection in zip(requests, selections, strict=True)
            if selection
        )
        self._show_output(
            Table(
                ("KIND", "VCPU", "RAM GiB", "DISK GiB", "GPU", "REQUESTED", "PLACED"),
                [
                    (
                        profile.name,
                        profile.vcpus,
                        profile.memory_gb,
                        profile.disk_gb,
                        profile.gpu_description,
                        profile.instance_count,
                        placed_counts[profile.name],
                    )
                    for profile in INSTANCE_PROFILES
                ],
            )
        )
        await self._report_running_instances([selection for selection in selections if selection])
        self._show_output(f"Now in use: {await self._format_utilization()}.")

    async def _explain_selection(self) -> None:
        self._show_output(f"Where should one more VM of {APP.size_description} go?")
        self._show_output(await self._explain_request("demo-new", APP))
        self._show_output(
            "The highest sum wins. ram, cpu and disk favor free capacity; "
            "pci and device keep GPU hosts for GPU jobs."
        )

    async def _show_build_failure(self) -> None:
        host = (await self._place_instances(["demo-new"], APP)).selections[0].host
        await self._client.report_build_failure(host=host, instance="demo-new")
        self._show_output(f"The VM goes to {host}, which reports that the build failed. The caller retries.")
        ranked = (await self._explain_request("demo-new", APP, limit=len(self._hosts))).ranked
        rows = [
            (rank, ranked_host.host, ranked_host.weight, ranked_host.weights.get("build_failure"))
            for rank, ranked_host in enumerate(ranked, 1)
            if rank <= 2 or ranked_host.host == host
        ]
        self._show_output(Table(("RANK", "HOST", "WEIGHT", "build_failure"), rows))
        retry_host = (await self._place_instances(["demo-new"], APP)).selections[0].host
        self._show_output(
            f"It goes to {retry_host}. The failure penalizes {host} until it expires or a build succeeds."
        )

    async def _show_placement_rules(self) -> None:
        self._show_output("Three database replicas, at most one in each zone:")
        group = {"name": "orders", "policy": "anti-affinity", "scope": "zone"}
        self._show_output(
            await self._place_instances([f"demo-replica-{n}" for n in (1, 2, 3)], DATABASE, group=group)
        )
        self._show_output(f"Two model servers, each using {INFERENCE.gpu_description} of a GPU:")
        self._show_output(await self._place_instances(["demo-model-1", "demo-model-2"], INFERENCE))

    async def _show_rejection(self) -> None:
        oversized_profile = InstanceProfile("huge", 1, 32, 1_450, 200)
        self._show_output(f"One VM of {oversized_profile.size_description}:")
        self._show_output(await self._place_instances(["demo-huge"], oversized_profile))

    async def _compare_policies(self) -> None:
        hosts = [host for host in self._hosts if not host.devices][:_COMPARISON_HOST_COUNT]
        arrivals = [(name, profile) for name, profile in generate_arrivals() if not profile.device_request]
        self._show_output(f"The same VMs fill {len(hosts)} of the hosts, in memory, until one is refused:")
        rows = []
        for name, config in POLICY_CONFIGS.items():
            result = await fill_hosts(hosts, arrivals, config)
            rows.append((name, result.placed_count, f"{result.memory_utilization:.0%}"))
        self._show_output(Table(("POLICY", "VMS PLACED", "MEMORY IN USE"), rows))
        self._show_output("`steelyard simulate` compares them on your fleet, with departures.")

    async def _place_instances(
        self, instances: list[str], instance_profile: InstanceProfile, **constraints: Any
    ) -> Selections:
        return await self._client.select_destinations(
            instances=tuple(instances), **instance_profile.ask, **self._host_constraints, **constraints
        )

    async def _try_place_instance(self, instance: str, instance_profile: InstanceProfile) -> Selection | None:
        try:
            return (await self._place_instances([instance], instance_profile)).selections[0]
        except NoValidHost:
            return None

    async def _explain_request(
        self, instance: str, instance_profile: InstanceProfile, limit: int = 3
    ) -> Explanation:
        return await self._client.explain(
            instances=(instance,), limit=limit, **instance_profile.ask, **self._host_constraints
        )

    async def _report_running_instances(self, selections: Sequence[Selection]) -> None:
        """Send the reports that the agents would send once the instances in `selections` run."""
        instances_by_host = defaultdict(list)
        for selection in selections:
            instances_by_host[selection.host].append(ListedInstance(selection.instance))
        reports = (replace(host, instances=tuple(instances_by_host[host.name])) for host in self._hosts)
        await asyncio.gather(*(self._client.send("report_host", report) for report in reports))

    async def _format_utilization(self) -> str:
        views = await asyncio.gather(*(self._client.get_host(name=host.name) for host in self._hosts))
        utilization = {
            label: sum(view.used[name] for view in views) / sum(view.capacity[name] for view in views)
            for name, label in (("VCPU", "vCPUs"), ("MEMORY_MB", "memory"), ("DISK_GB", "disk"))
        }
        return ", ".join(f"{fraction:.0%} of {label}" for label, fraction in utilization.items())
