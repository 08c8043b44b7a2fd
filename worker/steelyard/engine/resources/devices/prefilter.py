"""Vectorized fit checks, which leave few hosts to the backtracking search."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.resources.devices.backtracking import compute_sequence_numbers, sort_by_difficulty
from steelyard.engine.resources.devices.requirements import DeviceRequirement
from steelyard.engine.state.columns import Mask
from steelyard.engine.state.device_table import DeviceTable, hash_device_id
from steelyard.engine.state.device_usage import Indices


def find_eligible_devices(device_table: DeviceTable, requirement: DeviceRequirement, rows: Indices) -> Mask:
    """Return a mask, by device index and host, of the devices that can serve `requirement`."""
    mask: Mask = device_table.states.get_cached_values(requirement, requirement.check_fit).take(
        device_table.state_indices.take(rows, axis=1)
    )
    for device_ids, is_included in ((requirement.ids, True), (requirement.exclude_ids, False)):
        if device_ids:
            mask &= (
                np.isin(
                    device_table.id_hashes.take(rows, axis=1),
                    [hash_device_id(device_id) for device_id in device_ids],
                )
                == is_included
            )
    return mask


def check_requirement_fit(device_table: DeviceTable, requirement: DeviceRequirement, rows: Indices) -> Mask:
    mask = find_eligible_devices(device_table, requirement, rows)
    if requirement.same_numa:
        mask = _select_first_numa_node(device_table, mask, requirement.device_count, rows)
    has_enough_devices: Mask = _count_per_host(mask) >= requirement.device_count
    return has_enough_devices


def check_first_fit(
    device_table: DeviceTable, requirements: Sequence[DeviceRequirement], rows: Indices
) -> Mask:
    """Return a mask of the `rows` on which first-fit decreasing serves all `requirements`."""
    state_indices = device_table.state_indices.take(rows, axis=1)
    states = device_table.states.get_batch(0)
    remaining = states.free.take(state_indices, axis=1)
    last_sequence_numbers = np.zeros(state_indices.shape, np.int8)
    is_satisfied = np.ones(len(rows), bool)
    sequence_numbers = compute_sequence_numbers(requirements)
    for entry_index in sort_by_difficulty(requirements):
        requirement = requirements[entry_index]
        remaining_after = remaining - requirement.compute_amounts_by_size(states.size).take(
            state_indices, axis=1
        )
        sequence_number = np.maximum(last_sequence_numbers, sequence_numbers[entry_index])
        mask = (
            find_eligible_devices(device_table, requirement, rows)
            & (remaining_after >= 0).all(axis=0)
            & (remaining_after[1] >= sequence_number % 2)
        )
        if requirement.same_numa:
            mask = _select_first_numa_node(device_table, mask, requirement.device_count, rows)
        is_satisfied &= _count_per_host(mask) >= requirement.device_count
        mask &= mask.cumsum(axis=0, dtype=np.int8) <= requirement.device_count
        np.copyto(remaining, remaining_after, where=mask)
        np.copyto(last_sequence_numbers, sequence_number, where=mask)
    return is_satisfied


def _count_per_host(mask: Mask) -> NDArray[np.int8]:
    counts: NDArray[np.int8] = mask.sum(axis=0, dtype=np.int8)
    return counts


def _select_first_numa_node(device_table: DeviceTable, mask: Mask, min_count: int, rows: Indices) -> Mask:
    """Restrict `mask` to each host's first NUMA node that has `min_count` eligible devices."""
    nodes = device_table.numa_nodes.take(rows, axis=1)
    selected = np.zeros_like(mask)
    for node in range(nodes.max(initial=0), -1, -1):
        node_mask = mask & (nodes == node)
        np.copyto(selected, node_mask, where=_count_per_host(node_mask) >= min_count)
    return selected
