"""The RPC methods of Nova's scheduler service."""

import asyncio
import traceback
from contextlib import nullcontext, suppress
from typing import Any
from weakref import WeakValueDictionary

import structlog
from msgspec import Struct

from steelyard.messages.errors import InvalidRequest, NoValidHost, Unavailable
from steelyard.nova import oslo_messaging
from steelyard.nova.allocation_candidates import CandidateFinder
from steelyard.nova.claim_batcher import ClaimBatcher
from steelyard.nova.claim_loop import ClaimLoop
from steelyard.nova.hardware import HardwareRequest
from steelyard.nova.host_selector import HostSelector
from steelyard.nova.host_state import HostState
from steelyard.nova.host_sync import HostSynchronizer
from steelyard.nova.neutron_client import NeutronClient
from steelyard.nova.placement_client import MICROVERSION, Candidate
from steelyard.nova.request import is_rebuild, translate_request_spec
from steelyard.nova.server_groups import AffinityConstraints, InstanceLocator
from steelyard.openstack.request_spec import (
    Aggregate,
    RequestSpec,
    SelectArguments,
    UnsupportedFeatureError,
    parse_arguments,
)

log = structlog.get_logger()

Selections = list[list[dict[str, Any]]]


class _Instance(Struct):
    uuid: str


class _InstanceList(Struct):
    objects: list[_Instance]


class _CastArguments(Struct):
    """The arguments of all five casts."""

    aggregates: list[Aggregate] = []
    aggregate: Aggregate | None = None
    host_name: str = ""
    instance_info: _InstanceList | None = None
    instance_uuid: str = ""
    instance_uuids: list[str] = []


class SchedulerManager:
    def __init__(self, synchronizer: HostSynchronizer, neutron: NeutronClient | None = None) -> None:
        """`neutron` enables the routed-networks prefilter."""
        self.synchronizer, self._neutron = synchronizer, neutron
        self.claim_batcher = ClaimBatcher(synchronizer.placement)
        self.locator = InstanceLocator(
            synchronizer.host_manager, synchronizer.placement, synchronizer.api_database, synchronizer.cells
        )
        self._group_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def handle_call(
        self, call: oslo_messaging.OsloMessage, *, redelivered: bool
    ) -> Selections | oslo_messaging.RemoteError:
        """Return the reply to `call`. A tenant may see an error's text, so fleet details are only logged."""
        request_log = log.bind(request_id=call.request_id)
        try:
            oslo_messaging.validate_call(call, "select_destinations")
            arguments = parse_arguments(call.args, SelectArguments)
            request_log = request_log.bind(
                instances=arguments.instance_uuids, flavor=arguments.spec_obj.flavor.name
            )
            selections = await self._select_destinations(arguments, call.user_id, redelivered)
        except oslo_messaging.RemoteError as failure:
            request_log.warning("call_not_served", cause=str(failure))
            return failure
        except NoValidHost as error:
            request_log.info("refused", cause=str(error), rejected=error.data.get("rejected"))
            return oslo_messaging.build_no_valid_host_error("There are not enough hosts available.")
        except UnsupportedFeatureError as error:
            request_log.warning("unsupported", needs=str(error))
            return oslo_messaging.build_no_valid_host_error(f"This scheduler does not support {error}.")
        except InvalidRequest as error:
            request_log.warning("invalid_request", cause=str(error))
            return oslo_messaging.build_no_valid_host_error(f"The request is not valid: {error}.")
        except Unavailable as error:
            request_log.error("unavailable", cause=str(error))
        except Exception as error:
            # The exception text and frame locals could contain secrets from the message.
            request_log.error("fault", kind=type(error).__name__, at=traceback.format_tb(error.__traceback__))
        else:
            request_log.info(
                "placed",
                hosts=[
                    instance_selections[0]["nova_object.data"]["service_host"]
                    for instance_selections in selections
                ],
            )
            return selections
        return oslo_messaging.build_no_valid_host_error("The scheduler cannot decide at the moment.")

    def handle_cast(self, cast: oslo_messaging.OsloMessage) -> None:
        host_manager, instance_index, arguments = (
            self.synchronizer.host_manager,
            self.locator.instance_index,
            parse_arguments(cast.args, _CastArguments),
        )
        match cast.method:
            case "update_aggregates":
                host_manager.set_aggregates([*host_manager.aggregates.values(), *arguments.aggregates])
            case "delete_aggregate" if arguments.aggregate:
                host_manager.set_aggregates(
                    aggregate
                    for aggregate in host_manager.aggregates.values()
                    if aggregate.id != arguments.aggregate.id
                )
            case "update_instance_info" if arguments.instance_info:
                instance_index.add_instances(
                    arguments.host_name, (instance.uuid for instance in arguments.instance_info.objects)
                )
            case "delete_instance_info":
                instance_index.remove_instances(arguments.host_name, [arguments.instance_uuid])
                host_manager.on_instance_deleted(arguments.host_name, arguments.instance_uuid)
            case "sync_instance_info":
                for instance in instance_index.replace_instances(
                    arguments.host_name, arguments.instance_uuids
                ):
                    host_manager.on_instance_deleted(arguments.host_name, instance)
            case _:
                raise InvalidRequest("unknown cast method")

    async def _select_destinations(
        self, arguments: SelectArguments, user_id: str | None, redelivered: bool
    ) -> Selections:
        spec, instances, synchronizer = arguments.spec_obj, arguments.instance_uuids, self.synchronizer
        default_zone = synchronizer.settings.default_zone
        if not arguments.return_objects:
            raise UnsupportedFeatureError("callers that do not take Selection objects")
        if is_rebuild(spec):
            return [
                [build_selection_object(await self._select_rebuild_host(spec), None, default_zone)]
            ] * len(instances)
        if not (user_id := spec.user_id or user_id):
            raise InvalidRequest("user_id is missing")
        network_aggregates = (
            await self._neutron.fetch_network_aggregates(spec, synchronizer.placement)
            if self._neutron
            else []
        )
        # Each request of a group must see the claims of the previous one.
        group = spec.instance_group
        async with self._group_locks.setdefault(group.uuid, asyncio.Lock()) if group else nullcontext():
            claim_loop = ClaimLoop(
                spec,
                instances,
                user_id,
                network_aggregates,
                self.locator,
                synchronizer,
                self.claim_batcher,
                redelivered,
            )
            host_selections, selector = await claim_loop.select_and_claim_hosts()
        alternates = {}
        # The claims are committed, so the caller must receive them even if Placement fails now.
        with suppress(Unavailable, InvalidRequest):
            alternate_count = synchronizer.settings.alternate_count if arguments.return_alternates else 0
            alternates = await selector.select_alternates(host_selections, alternate_count)
        destinations = [
            [
                (host_selection.host, host_selection.candidate),
                *alternates.get(host_selection.host.node.cell_uuid, ()),
            ]
            for host_selection in host_selections
        ]
        return [
            [
                build_selection_object(host, candidate, default_zone, selector.request.enforced_hardware)
                for host, candidate in instance_destinations
            ]
            for instance_destinations in destinations
        ]

    async def _select_rebuild_host(self, spec: RequestSpec) -> HostState:
        synchronizer = self.synchronizer
        await synchronizer.sync_databases()
        request = translate_request_spec(spec, synchronizer.settings, synchronizer.host_manager)
        candidate_finder = CandidateFinder(
            request, synchronizer.host_manager, synchronizer.placement, use_cache=True
        )
        selector = HostSelector(request, AffinityConstraints(), synchronizer.host_manager, candidate_finder)
        if host := selector.select_host_without_claim():
            return host
        raise NoValidHost("the host rejects the new image", rejected=selector.count_rejections())


def build_selection_object(
    host: HostState, candidate: Candidate | None, default_zone: str, hardware: HardwareRequest | None = None
) -> dict[str, Any]:
    limits = dict.fromkeys(("numa_topology", "vcpu", "disk_gb", "memory_mb"))
    if hardware and hardware.topology:
        limits["numa_topology"] = _build_numa_limits(host, hardware)
    zones = host.get_metadata_items("availability_zone")
    return oslo_messaging.build_versioned_object(
        "Selection",
        "1.1",
        compute_node_uuid=host.node.uuid,
        service_host=host.node.host,
        nodename=host.nodename,
        cell_uuid=host.node.cell_uuid,
        limits=oslo_messaging.build_versioned_object("SchedulerLimits", "1.0", **limits),
        allocation_request=oslo_messaging.encode_json(candidate),
        allocation_request_version=MICROVERSION if candidate else None,
        availability_zone=min(zones, default=default_zone),
    )


def _build_numa_limits(host: HostState, hardware: HardwareRequest) -> dict[str, Any]:
    """Return the limits with which nova-compute fits the guest again."""
    fields: dict[str, Any] = {
        "cpu_allocation_ratio": host.node.cpu_allocation_ratio,
        "ram_allocation_ratio": host.node.ram_allocation_ratio,
    }
    if metadata := hardware.network_metadata:
        fields["network_metadata"] = oslo_messaging.build_versioned_object(
            "NetworkMetadata", "1.0", physnets=sorted(metadata.physnets), tunneled=metadata.tunneled
        )
    return oslo_messaging.build_versioned_object("NUMATopologyLimits", "1.1", **fields)
