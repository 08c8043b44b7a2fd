"""The `--check` report: settings and flavors that would be rejected."""

from msgspec import Struct

from steelyard.engine.api import WEIGHERS
from steelyard.messages.errors import InvalidRequest, Unavailable
from steelyard.nova.filters import FILTERS
from steelyard.nova.host_sync import HostSynchronizer
from steelyard.nova.neutron_client import NeutronClient
from steelyard.nova.settings import IMAGE_WEIGHER, Settings
from steelyard.nova.transport import RABBIT_SECTION
from steelyard.openstack.nova_conf import NOVA_FILTERS, NovaConf, get_enabled_filters
from steelyard.openstack.numa_topology import build_guest_topology
from steelyard.openstack.request_spec import Flavor, RequestSpec
from steelyard.openstack.resource_request import build_resource_request


class CheckReport(Struct):
    # Each of these aborts startup.
    refused_settings: list[str]
    # Flavor name: the unsupported feature.
    refused_flavors: dict[str, str] = {}
    notes: list[str] = []
    # Errors from the services that could not be read, whose checks were skipped.
    unreachable: list[str] = []
    hosts: int = 0
    usable_hosts: int = 0
    flavors: int | None = None
    # The files and environment variables that were read. Later ones take precedence.
    sources: list[str] = []


def find_unsupported_settings(conf: NovaConf) -> list[str]:
    unsupported = [
        f"the filter {_redact_name(name)}" for name in get_enabled_filters(conf) if name not in NOVA_FILTERS
    ]
    # An out-of-tree class may have the same name as one of Nova's.
    for path in conf.get_all_values("filter_scheduler", "available_filters"):
        name = path.rpartition(".")[2]
        if not path.startswith("nova.scheduler.filters.") and name in NOVA_FILTERS.intersection(
            get_enabled_filters(conf)
        ):
            unsupported.append(f"the filter {_redact_name(path)}")
    supported_weighers = {"all_weighers", IMAGE_WEIGHER, *(weigher.nova_class for weigher in WEIGHERS)}
    for path in conf.get_list("filter_scheduler", "weight_classes"):
        if (
            not path.startswith("nova.scheduler.weights.")
            or path.rpartition(".")[2] not in supported_weighers
        ):
            unsupported.append(f"the weigher {_redact_name(path)}")
    if conf.get_list("DEFAULT", "config_source"):
        unsupported.append("config_source")
    if (conf.get_value("DEFAULT", "servicegroup_driver") or "db") != "db":
        unsupported.append("a servicegroup_driver other than db")
    if conf.get_value(RABBIT_SECTION, "kombu_compression"):
        unsupported.append("kombu_compression")
    if (conf.get_value(RABBIT_SECTION, "rabbit_login_method") or "PLAIN") not in ("PLAIN", "AMQPLAIN"):
        unsupported.append("a rabbit_login_method other than PLAIN or AMQPLAIN")
    return unsupported


def collect_warnings(conf: NovaConf) -> list[str]:
    """Return a warning for each enabled nova-scheduler task that the replacement does not perform."""
    if (conf.get_int("scheduler", "discover_hosts_in_cells_interval") or 0) > 0:
        return ["New hosts are not discovered: run `nova-manage cell_v2 discover_hosts` after adding one."]
    return []


def find_unsupported_feature(flavor: Flavor, settings: Settings) -> str | None:
    spec = RequestSpec(flavor, project_id="")
    try:
        build_resource_request(spec, service_version=0)
        build_guest_topology(spec)
        for name in FILTERS.keys() & settings.filters:
            list(FILTERS[name](spec, settings))
    except InvalidRequest as error:
        return str(error)
    return None


async def build_check_report(
    conf: NovaConf, synchronizer: HostSynchronizer, neutron: NeutronClient | None
) -> CheckReport:
    """Check `conf` and the flavors. The settings are checked even if a service is unreachable."""
    report = CheckReport(find_unsupported_settings(conf), notes=collect_warnings(conf), sources=conf.sources)
    try:
        if neutron:
            await neutron.check_connection()
    except Unavailable as error:
        report.unreachable.append(str(error))
    try:
        await synchronizer.sync_all_hosts()
        flavors = await synchronizer.api_database.fetch_flavors()
    except Unavailable as error:
        report.unreachable.append(str(error))
        return report
    for flavor in flavors:
        if feature := find_unsupported_feature(flavor, synchronizer.settings):
            report.refused_flavors[flavor.name or ""] = feature
    hosts = synchronizer.host_manager.hosts.values()
    report.unreachable += [
        f"cannot read the database of cell {cell_uuid}"
        for cell_uuid in synchronizer.host_manager.unreachable_cells
    ]
    report.flavors, report.hosts = len(flavors), len(hosts)
    report.usable_hosts = sum(host.is_active and host.is_mapped and bool(host.providers) for host in hosts)
    if unmapped_count := sum(not host.is_mapped for host in hosts):
        report.notes.append(f"Hosts that are not mapped to a cell are not used: {unmapped_count:,}.")
    return report


def _redact_name(name: str) -> str:
    """Return `name` if it is a dotted identifier. A wrongly indented next line could add a password."""
    return name if name.replace(".", "_").isidentifier() else "(one that is not a name)"
