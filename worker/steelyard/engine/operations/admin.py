"""Handlers with which operators change the config and hosts."""

from msgspec.structs import replace

from steelyard.engine.operations.audit import record_change
from steelyard.engine.operations.history_events import record_removal
from steelyard.engine.operations.instances import remove_host_allocation, write_instance
from steelyard.engine.operations.overlaps import recompute_overlaps
from steelyard.engine.operations.reservations import remove_unused_blocks
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.records import CONFIG, HOST, HOST_STATUS, LISTING, PAST_CONFIG, Host, StoredConfig
from steelyard.engine.state.transaction import Transaction
from steelyard.engine.state.usage import INSTANCES
from steelyard.messages import admin, limits
from steelyard.messages.audit import ConfigVersion, ConfigVersions
from steelyard.messages.base import normalize_host_name
from steelyard.messages.codec import convert_value
from steelyard.messages.config import Config
from steelyard.messages.config_diff import diff_configs, format_value
from steelyard.messages.errors import Conflict, InvalidRequest, NotFound
from steelyard.messages.placing import Done


def get_config(
    request_cache: RequestCache, transaction: Transaction, request: admin.GetConfig
) -> admin.StoredConfig:
    stored: StoredConfig | None = _read_current_config(transaction)
    if request.version not in (None, transaction.fleet.config_version):
        stored = transaction.read_record(PAST_CONFIG, str(request.version))
    if stored is None:
        raise NotFound(
            f"version: the config is at version {transaction.fleet.config_version}, and the "
            f"{limits.PAST_CONFIGS} before it are kept; {request.version} is not among them"
        )
    return admin.StoredConfig(stored.document, stored.version)


def list_config_versions(
    request_cache: RequestCache, transaction: Transaction, request: admin.Nothing
) -> ConfigVersions:
    versions = []
    stored: StoredConfig | None = _read_current_config(transaction)
    while stored and stored.version:
        versions.append(ConfigVersion(stored.version, stored.change))
        stored = transaction.read_record(PAST_CONFIG, str(stored.version - 1))
    return ConfigVersions(versions)


def _read_current_config(transaction: Transaction) -> StoredConfig:
    return transaction.read_record(CONFIG) or StoredConfig(0, {})


def set_config(
    request_cache: RequestCache, transaction: Transaction, request: admin.SetConfig
) -> admin.ConfigAccepted:
    config = convert_value(request.config, Config)
    request_cache.compile_config(config).check_plugins()
    old_config = _read_current_config(transaction)
    version = old_config.version
    if request.if_version not in (None, version):
        raise Conflict(f"if_version: the config is at version {version}, not {request.if_version}")
    if request.if_changed and request.config == old_config.document:
        return admin.ConfigAccepted(_list_unknown_hosts(transaction.fleet, config), version)
    old_pools = transaction.fleet.pools
    changes = list(map(str, diff_configs(transaction.fleet.config, config)))
    entry = record_change(transaction, "set_config", f"version {version + 1}", changes)
    transaction.write_record(PAST_CONFIG, str(version), old_config)
    if version >= limits.PAST_CONFIGS:
        transaction.write_record(PAST_CONFIG, str(version - limits.PAST_CONFIGS), None)
    transaction.write_record(CONFIG, "", StoredConfig(version + 1, request.config, entry))
    if transaction.fleet.pools is not old_pools:
        recompute_overlaps(transaction)
    transaction.barrier = True
    return admin.ConfigAccepted(_list_unknown_hosts(transaction.fleet, config), version + 1)


def _list_unknown_hosts(fleet: Fleet, config: Config) -> list[str]:
    """Return the names in `config` of hosts that have never reported."""
    host_names = [name for aggregate in config.aggregates for name in aggregate.hosts]
    host_names += [name for pool in config.pools for name in pool.hosts]
    host_names += [name for tag in config.tags if tag.kind == "host" for name in tag.members]
    hosts = fleet.hosts
    unknown_hosts: dict[str, str] = {}
    for name in dict.fromkeys(host_names):
        row = hosts.row_by_key.get(normalize_host_name(name))
        if row is None or not (hosts.last_heartbeat_at[row] or _has_reported(fleet, hosts.keys[row])):
            unknown_hosts.setdefault(normalize_host_name(name), name)
    return sorted(unknown_hosts.values())


def set_host(request_cache: RequestCache, transaction: Transaction, request: admin.SetHost) -> Done:
    key = normalize_host_name(request.name)
    if request.create:
        host = transaction.read_record(HOST, key) or create_host(transaction.fleet, request.name)
    else:
        _, host = require_host(transaction, request.name)
    old_host = replace(host)
    if request.enabled is not None:
        # Enabling a host clears the reason for disabling it.
        host.enabled, host.reason = request.enabled, None if request.enabled else host.reason
    if request.reason is not None:
        host.reason = request.reason
    disabled_devices = host.disabled_devices if request.disabled_devices is None else request.disabled_devices
    host.disabled_devices = tuple(
        sorted({*disabled_devices, *request.disable_devices} - {*request.enable_devices})
    )
    if len(host.disabled_devices) > limits.TRAITS:
        raise InvalidRequest(f"disable_devices: a host may have {limits.TRAITS:,} disabled devices at most")
    changes = [] if HOST.prefix + key in transaction.fleet.records else ["+ created"]
    for field in ("enabled", "reason", "disabled_devices"):
        if (old := getattr(old_host, field)) != (new := getattr(host, field)):
            changes.append(f"~ {field}: {format_value(old)} -> {format_value(new)}")
    if not changes:
        return Done((request.name,) if request.list_unchanged else ())
    transaction.write_record(HOST, key, host)
    record_change(transaction, "set_host", host.name, changes)
    return Done()


def remove_host(request_cache: RequestCache, transaction: Transaction, request: admin.RemoveHost) -> Done:
    key, host = require_host(transaction, request.name)
    hosted_instances = transaction.fleet.list_host_instances(transaction.fleet.hosts.row_by_key[key])
    if hosted_instances and not request.force:
        raise Conflict(
            f"host {host.name} holds {len(hosted_instances):,} instance(s): move or release them, or "
            "use force"
        )
    transaction.guard_counter(key, INSTANCES)
    changes = ["- removed", *(f"- instance {name}" for name, _ in hosted_instances)]
    record_change(transaction, "remove_host", host.name, changes)
    for name, instance in hosted_instances:
        record_removal(transaction, name, instance, key, "released", "the host was removed")
        write_instance(request_cache, transaction, name, instance, remove_host_allocation(instance, key))
    remove_unused_blocks(request_cache, transaction, key)
    transaction.write_record(LISTING, key, None)
    transaction.write_record(HOST_STATUS, key, None)
    transaction.write_record(HOST, key, None)
    return Done()


def _has_reported(fleet: Fleet, key: str) -> bool:
    host = fleet.get_record(HOST, key)
    return host is not None and host.spec is not None


def require_host(transaction: Transaction, name: str) -> tuple[str, Host]:
    key = normalize_host_name(name)
    host = transaction.read_record(HOST, key)
    if host is None:
        raise NotFound(f"no host is named {name!r}")
    return key, host


def create_host(fleet: Fleet, name: str) -> Host:
    if len(fleet.hosts.row_by_key) >= limits.HOSTS:
        raise InvalidRequest(f"name: a fleet may have {limits.HOSTS:,} hosts at most")
    return Host(name, enabled=fleet.config.scheduler.enable_new_hosts)
