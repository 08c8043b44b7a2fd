"""Reserves hosts with free PCI units or devices for the requests that need them."""

import numpy as np

from steelyard.engine.rules.context import RequestContext
from steelyard.engine.state.columns import Column, Operand, Rows
from steelyard.engine.weighers.base import RawWeights, Weigher

_PCI_CLASSES = ("SRIOV_NET_VF", "PCI_DEVICE", "PGPU", "VGPU")
_NOVA_MAX_PCI_DEVICES = 99


def is_pci_class(resource_class: str) -> bool:
    return resource_class in _PCI_CLASSES or resource_class.startswith("CUSTOM_PCI_")


def build_raw_weights(context: RequestContext) -> RawWeights | None:
    hosts = context.fleet.hosts
    fleet_classes = [resource_class for resource_class in hosts.free if is_pci_class(resource_class)]
    requested_classes = [
        resource_class for resource_class in context.resources if is_pci_class(resource_class)
    ]

    def sum_free_units(resource_classes: list[str], rows: Rows) -> Column:
        total = np.zeros(len(rows))
        for resource_class in resource_classes:
            total += np.maximum(context.free_capacity.get_column(hosts.free, resource_class).take(rows), 0)
        return total

    def score_hosts_without_free_devices(rows: Rows) -> Column:
        return np.where(
            hosts.devices.has_unused.take(rows) | (sum_free_units(fleet_classes, rows) > 0), 0.0, 1.0
        )

    if context.uses_nova_scoring:
        nova_classes = [resource_class for resource_class in fleet_classes if resource_class != "VGPU"]
        return (
            RawWeights(
                lambda rows: -np.minimum(sum_free_units(nova_classes, rows), _NOVA_MAX_PCI_DEVICES),
                cache_key="nova pci",
            )
            if nova_classes
            else None
        )
    if requested_classes:
        sign = -1.0 if context.fleet.config.filter_scheduler.pci_policy == "best_fit" else 1.0
        return RawWeights(lambda rows: sign * sum_free_units(requested_classes, rows))
    if context.ask.devices or context.ask.init_devices or not (fleet_classes or hosts.devices.host_count):
        return None
    if fleet_classes:
        return RawWeights(score_hosts_without_free_devices, cache_key="no free pci")
    return RawWeights((Operand(hosts.devices.has_unused, -1.0),), refresh=hosts.devices.flush_updates)


PCI = Weigher("pci", 1.0, build_raw_weights, "PCIWeigher")
