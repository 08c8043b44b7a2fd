"""Entry points: run the scheduler from nova.conf, or check the deployment."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import structlog

from steelyard.messages.errors import InvalidRequest
from steelyard.nova.check import CheckReport, build_check_report, collect_warnings, find_unsupported_settings
from steelyard.nova.databases import ApiDatabase
from steelyard.nova.host_sync import HostSynchronizer
from steelyard.nova.manager import SchedulerManager
from steelyard.nova.neutron_client import NeutronClient
from steelyard.nova.placement_client import PlacementClient
from steelyard.nova.rpc_server import RpcServer
from steelyard.nova.settings import Settings
from steelyard.nova.transport import Transport
from steelyard.openstack.nova_conf import NovaConf
from steelyard.util import logs
from steelyard.util.jit import compile_functions

log = structlog.get_logger()

# The database and Keystone libraries block. A cell that hangs must leave threads for Placement.
_THREAD_COUNT = 64


async def run_scheduler(conf: NovaConf) -> None:
    if unsupported_settings := find_unsupported_settings(conf):
        raise InvalidRequest(f"nova.conf enables unsupported features: {'; '.join(unsupported_settings)}")
    transport, synchronizer = Transport.from_conf(conf), _create_synchronizer(conf)
    neutron = _create_neutron_client(conf, synchronizer.settings)
    logs.configure_logging()
    for warning in collect_warnings(conf):
        log.warning("left_undone", note=warning)
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(_THREAD_COUNT))
    compile_functions()
    await synchronizer.sync_all_hosts()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signal_number, stop.set)
    manager = SchedulerManager(synchronizer, neutron)
    coroutines = (
        RpcServer(transport, manager).serve_until_stopped(stop),
        synchronizer.run_sync_loops(),
        manager.claim_batcher.run_senders(),
    )
    # Only the server returns normally. If the sync loops fail, the process must exit.
    done, pending = await asyncio.wait(
        map(asyncio.create_task, coroutines), return_when=asyncio.FIRST_COMPLETED
    )
    for task in pending:
        task.cancel()
    for task in done:
        task.result()


async def check_deployment(conf: NovaConf) -> CheckReport:
    """Read the databases and Placement as at startup, without contacting the broker."""
    Transport.from_conf(conf)
    synchronizer = _create_synchronizer(conf)
    neutron = _create_neutron_client(conf, synchronizer.settings)
    logs.configure_logging()
    return await build_check_report(conf, synchronizer, neutron)


def _create_neutron_client(conf: NovaConf, settings: Settings) -> NeutronClient | None:
    return NeutronClient.from_conf(conf) if settings.match_routed_networks else None


def _create_synchronizer(conf: NovaConf) -> HostSynchronizer:
    settings = Settings.from_conf(conf)
    return HostSynchronizer(settings, ApiDatabase(conf, settings), PlacementClient.from_conf(conf))
