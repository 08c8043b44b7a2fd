"""The options that describe a request, shared by every command that takes one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgspec
from typer import Option

from steelyard.cli import parsers
from steelyard.cli.option_groups import expand_dataclass_options
from steelyard.cli.options import fetch_config
from steelyard.messages.config import Flavor
from steelyard.messages.devices import DeviceEntries, DeviceHostPolicy, DevicePolicy
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.numa import ThreadPolicy
from steelyard.messages.placing import GroupPolicy, Scope
from steelyard.messages.suggestions import format_suggestions
lazy from steelyard.client.base import Client

RepeatedValues = list[str] | None


MoveOption = Annotated[bool, Option("--move", help="Find new hosts for instances that have one.")]
SameHostOption = Annotated[bool, Option("--allow-same-host", help="A move may choose its source host.")]
CrossCellOption = Annotated[bool, Option("--allow-cross-cell", help="A move may leave its cell.")]


@dataclass(frozen=True, kw_only=True)
class RequestFlags:
    """The request options, one per field. An option of list type is repeatable."""

    flavor: Annotated[
        str | None, Option(metavar="NAME", help="A size from the config's flavors; other flags adjust it.")
    ] = None
    vcpu: Annotated[int | None, Option(metavar="N", help="Virtual CPUs.")] = None
    pcpu: Annotated[int | None, Option(metavar="N", help="Pinned CPUs.")] = None
    ram: Annotated[str | None, Option(metavar="SIZE", help="Memory, in MiB or such as 8G.")] = None
    disk: Annotated[str | None, Option(metavar="SIZE", help="Disk, in GiB or such as 2T.")] = None
    resource: Annotated[RepeatedValues, Option(metavar="CLASS=N", help="Any other resource class.")] = None
    project: Annotated[str | None, Option(metavar="NAME", help="The requesting project.")] = None
    zone: Annotated[str | None, Option(metavar="NAME", help="Only hosts in this zone.")] = None
    label: Annotated[RepeatedValues, Option(metavar="KEY=VALUE", help="A label for conditions to read.")] = (
        None
    )
    trait: Annotated[RepeatedValues, Option(metavar="NAME", help="Only hosts with this trait.")] = None
    forbid_trait: Annotated[RepeatedValues, Option(metavar="NAME", help="No host with this trait.")] = None
    force_host: Annotated[
        RepeatedValues, Option(metavar="HOST", help="Only these hosts; all filters still apply.")
    ] = None
    ignore_host: Annotated[RepeatedValues, Option(metavar="HOST", help="Not these hosts.")] = None
    group: Annotated[str | None, Option(metavar="NAME", help="A server group; needs --group-policy.")] = None
    group_policy: Annotated[GroupPolicy | None, Option(help="The group's policy.")] = None
    group_scope: Annotated[Scope | None, Option(help="The policy's scope; host if unset.")] = None
    max_members: Annotated[
        int | None, Option(metavar="N", help="Anti-affinity: maximum members per scope; 1 if unset.")
    ] = None
    tag: Annotated[
        RepeatedValues, Option(metavar="NAME=STRATEGY", help="Prefer, avoid, exclude or require a tag.")
    ] = None
    pool: Annotated[
        RepeatedValues,
        Option(metavar="KIND[/NAME]:CLASS=N", help="A pool requirement, such as network:IPV4_ADDRESS=1."),
    ] = None
    numa_nodes: Annotated[int | None, Option(metavar="N", help="Divide the instance over N NUMA nodes.")] = (
        None
    )
    page_size: Annotated[
        str | None, Option(metavar="SIZE", help="small, large, any, or in KiB or such as 2M.")
    ] = None
    thread_policy: Annotated[ThreadPolicy | None, Option(help="Pinning to sibling threads.")] = None
    isolate_emulator: Annotated[
        bool, Option("--isolate-emulator", help="Pin one more CPU for the emulator.")
    ] = False
    local_devices: Annotated[
        Literal["required", "preferred"] | None, Option(help="Devices on the instance's NUMA nodes.")
    ] = None
    gpus: Annotated[int | None, Option(metavar="N", help="GPU count; whole GPUs by default.")] = None
    gpu_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Memory on each GPU, in MiB or such as 8G or 50%.")
    ] = None
    gpu_cores: Annotated[int | None, Option(metavar="PERCENT", help="Compute on each GPU.")] = None
    gpu_model: Annotated[RepeatedValues, Option(metavar="WORD", help="Only GPUs of these models.")] = None
    gpu_exclusive: Annotated[bool, Option("--gpu-exclusive", help="Do not share the GPUs.")] = False
    gpu_same_numa: Annotated[bool, Option("--gpu-same-numa", help="All GPUs on one NUMA node.")] = False
    gpu_policy: Annotated[DevicePolicy | None, Option(help="The GPU selection policy.")] = None
    gpu_host_policy: Annotated[DeviceHostPolicy | None, Option(help="The GPU host selection policy.")] = None
    gpu_weights: Annotated[
        str | None, Option(metavar="TERMS", help="GPU score weights, such as slot=1,core=1,memory=3.")
    ] = None
    reservation: Annotated[str | None, Option(metavar="NAME", help="Use this reservation's capacity.")] = None
    preemptible: Annotated[
        bool | None, Option("--preemptible/--no-preemptible", help="A later request may preempt it.")
    ] = None
    priority: Annotated[
        int | None, Option(metavar="N", help="The lowest is preempted first; 0 if unset.")
    ] = None
    preempt: Annotated[bool, Option("--preempt", help="If no host is valid, select victims.")] = False

    async def resolve_params(self, client: Client, *, move: bool) -> dict[str, Any]:
        """Return the fields of a Search. A size is required unless `move` is set.

        The workers resolve the flavor, which a caller's role permits, unless options edit its GPUs or NUMA.
        """
        if self.flavor is None or self._build_devices(()) or self._build_numa():
            return await self.expand_params(client, move=move)
        return replace(self, flavor=None).build_params({}) | {"flavor": self.flavor}

    async def expand_params(self, client: Client, *, move: bool = False) -> dict[str, Any]:
        """Return `build_params` with the flavors in the config of `client`."""
        params = self.build_params(await fetch_flavors(client) if self.flavor is not None else {})
        if "resources" not in params and not move:
            raise InvalidRequest("give a size: --flavor, or any of --vcpu, --ram, --disk, --resource, --gpus")
        return params

    def build_params(self, flavors: Mapping[str, Flavor]) -> dict[str, Any]:
        """Return the specified Search fields as plain JSON; `resources` only if there is a size."""
        flavor = self._get_flavor(flavors)
        params = _drop_unset_fields(
            resources=self._build_resources(),
            project=self.project,
            zone=self.zone,
            labels=parsers.parse_pairs(self.label, "--label"),
            required_traits=self.trait,
            forbidden_traits=self.forbid_trait,
            force_hosts=self.force_host,
            ignore_hosts=self.ignore_host,
            group=self._build_group(),
            tags=parsers.parse_pairs(self.tag, "--tag"),
            pools=[parsers.parse_pool_entry(text) for text in self.pool or ()],
            devices=self._build_devices(flavor.devices if flavor else ()),
            device_policy=self.gpu_policy,
            device_host_policy=self.gpu_host_policy,
            device_weights=self.gpu_weights,
            reservation=self.reservation,
            preemptible=self.preemptible,
            priority=self.priority,
            preempt=self.preempt or None,
        )
        if flavor:
            params = _drop_unset_fields(**flavor.apply_defaults(params))
        if numa_overrides := self._build_numa():
            params["numa"] = (msgspec.to_builtins(params.get("numa")) or {}) | numa_overrides
        return {"resources": {}} | params if "devices" in params or "pools" in params else params

    def _get_flavor(self, flavors: Mapping[str, Flavor]) -> Flavor | None:
        if self.flavor is None:
            return None
        if self.flavor not in flavors:
            suggestions = format_suggestions(self.flavor, flavors)
            raise InvalidRequest(f"--flavor: the config has no flavor {self.flavor!r}; {suggestions}")
        return flavors[self.flavor]

    def _build_resources(self) -> dict[str, int]:
        return parsers.parse_resources(self.resource, "--resource") | _drop_unset_fields(
            VCPU=self.vcpu,
            PCPU=self.pcpu,
            MEMORY_MB=parsers.parse_size(self.ram, "M", "--ram"),
            DISK_GB=parsers.parse_size(self.disk, "G", "--disk"),
        )

    def _build_numa(self) -> dict[str, Any]:
        return _drop_unset_fields(
            nodes=self.numa_nodes,
            page_size=parsers.parse_page_size(self.page_size),
            thread_policy=self.thread_policy,
            isolate_emulator=self.isolate_emulator or None,
            local_devices=self.local_devices,
        )

    def _build_group(self) -> dict[str, Any]:
        group = _drop_unset_fields(
            name=self.group, policy=self.group_policy, scope=self.group_scope, max_members=self.max_members
        )
        if group and not {"name", "policy"} <= group.keys():
            raise InvalidRequest("a group needs both --group and --group-policy")
        return group

    def _build_devices(self, flavor_devices: DeviceEntries) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]] = list(msgspec.to_builtins(flavor_devices))
        memory = parsers.parse_device_memory(self.gpu_memory)
        overrides = memory | _drop_unset_fields(
            count=self.gpus,
            cores=self.gpu_cores,
            models=self.gpu_model,
            exclusive=self.gpu_exclusive or None,
            same_numa=self.gpu_same_numa or None,
        )
        if not overrides:
            return entries
        memory_reset = {"memory_mb": None, "memory_percent": None} if memory else {}
        return [_drop_unset_fields(**entry | memory_reset | overrides) for entry in entries or [{}]]


# The options that describe a reservation's block.
BLOCK_FLAGS = (
    *("flavor", "vcpu", "pcpu", "ram", "disk", "resource", "project", "zone", "trait", "tag"),
    *("numa_nodes", "page_size", "thread_policy", "isolate_emulator", "local_devices"),
    *("gpus", "gpu_memory", "gpu_cores", "gpu_model", "gpu_exclusive", "gpu_same_numa"),
)
with_request_flags = expand_dataclass_options("request", RequestFlags)


async def fetch_flavors(client: Client) -> dict[str, Flavor]:
    return {flavor.name: flavor for flavor in (await fetch_config(client)).flavors}


def _drop_unset_fields(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}
