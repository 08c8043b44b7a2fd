"""Builds the report of the machine that the agent runs on."""

import asyncio
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import msgspec
import psutil
import structlog
from msgspec.structs import replace

from steelyard.agent import pci, topology
from steelyard.agent.cpu import CpuMetrics
from steelyard.agent.missing_domains import MissingDomains
from steelyard.agent.probe import Probe
from steelyard.agent.settings import Settings
from steelyard.messages.errors import InvalidRequest, Unavailable
from steelyard.messages.numa import NumaNode
from steelyard.messages.reports import Device, HostReport, Inventory
lazy from steelyard.agent.libvirt_domains import HypervisorState, read_hypervisor
lazy from steelyard.agent.nvml import read_gpus

log = structlog.get_logger()

RESERVED_MEMORY_MB = 512


class Machine:
    def __init__(self, settings: Settings) -> None:
        if not Path(settings.disk_path).is_dir():
            raise InvalidRequest(f"disk_path: {settings.disk_path!r} is not a directory")
        topology.check_cpus_exist(settings)
        self._settings = settings
        self._cpu_metrics = CpuMetrics()
        self._inventory_probe = Probe(
            "the inventory", lambda: (self._read_inventory(), self._read_numa_nodes())
        )
        if settings.libvirt and not find_spec("libvirt"):
            raise InvalidRequest(
                "reading libvirt needs the extra steelyard[libvirt]: pip install libvirt-python"
            )
        self._hypervisor_probe = (
            Probe("libvirt", partial(self._read_hypervisor, settings.libvirt)) if settings.libvirt else None
        )
        self._gpu_probe = Probe("NVML", read_gpus) if find_spec("pynvml") else None
        self._hypervisor_version = 0
        self._missing_domains = MissingDomains()
        self._known_devices: dict[str, Device] = {}

    async def collect_report(self) -> HostReport | None:
        """Return the host's current state, or None if its inventory cannot be read."""
        resources, hypervisor, devices = await asyncio.gather(
            self._inventory_probe.read_value(),
            self._hypervisor_probe.read_value() if self._hypervisor_probe else _skip_probe(),
            self._gpu_probe.read_value() if self._gpu_probe else _skip_probe(),
        )
        if resources is None:
            return None
        inventory, numa_nodes = resources
        instances = None
        if hypervisor:
            self._hypervisor_version = hypervisor.version
            instances = self._missing_domains.extend_listing(hypervisor.instances, time.monotonic())
        settings = self._settings
        return HostReport(
            name=settings.name,
            zone=settings.zone,
            cell=settings.cell,
            rack=settings.rack,
            traits=tuple(sorted(set(settings.traits))),
            labels=settings.labels,
            inventory=inventory,
            numa_nodes=numa_nodes,
            metrics=self._cpu_metrics.read_metrics(),
            hypervisor_version=self._hypervisor_version,
            devices=self._merge_known_devices(devices or []),
            instances=instances,
        )

    async def require_report(self) -> HostReport:
        if (report := await self.collect_report()) is None:
            raise Unavailable("this machine's inventory cannot be read")
        return report

    def _read_hypervisor(self, uri: str) -> HypervisorState:
        dedicated_cpus = None if self._settings.has_unknown_dedicated_cpus else self._settings.dedicated_cpus
        return read_hypervisor(uri, self._read_numa_nodes(), dedicated_cpus)

    def _read_numa_nodes(self) -> tuple[NumaNode, ...]:
        """Return no nodes if the dedicated CPUs are unknown, so that PCPU is allocated by count alone."""
        if self._settings.has_unknown_dedicated_cpus:
            return ()
        return topology.read_numa_nodes(topology.read_cpu_sets(self._settings), pci.count_virtual_functions())

    def _read_inventory(self) -> dict[str, Inventory]:
        """Return totals only: the workers compute usage from instances."""
        cpu_sets = topology.read_cpu_sets(self._settings)
        inventory = {
            "VCPU": Inventory(len(cpu_sets.shared)),
            "PCPU": Inventory(len(cpu_sets.dedicated)),
            "MEMORY_MB": Inventory(psutil.virtual_memory().total // 2**20, reserved=RESERVED_MEMORY_MB),
            "DISK_GB": Inventory(psutil.disk_usage(self._settings.disk_path).total // 2**30),
            "SRIOV_NET_VF": Inventory(pci.count_virtual_functions().total()),
        }
        for resource_class, overrides in self._settings.inventory.items():
            measured = inventory.get(resource_class, Inventory(0))
            inventory[resource_class] = replace(measured, **msgspec.to_builtins(overrides))
        return {
            resource_class: class_inventory
            for resource_class, class_inventory in inventory.items()
            if class_inventory.total
        }

    def _merge_known_devices(self, responsive_devices: list[Device]) -> tuple[Device, ...]:
        """Return `responsive_devices` plus each device seen earlier, marked unhealthy."""
        previous_devices = self._known_devices
        self._known_devices = {
            uuid: replace(device, healthy=False) for uuid, device in previous_devices.items()
        }
        self._known_devices |= {device.id: device for device in responsive_devices}
        for uuid, device in self._known_devices.items():
            if not device.healthy and (uuid not in previous_devices or previous_devices[uuid].healthy):
                log.warning("card is unhealthy", card=uuid)
        return tuple(self._known_devices.values())


async def _skip_probe() -> None:
    return None
