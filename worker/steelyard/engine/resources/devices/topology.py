"""The part of a host's `defrag` cost that comes from the models and links of its devices."""

from collections.abc import Mapping
from math import copysign, log1p

import numpy as np

from steelyard.engine.resources.devices.requirements import DeviceRequirement
from steelyard.engine.resources.devices.subsets import SubsetQuery, get_best_tier
from steelyard.engine.state.columns import Mask
from steelyard.engine.state.device_layout import DeviceLayout, build_index_mask
from steelyard.engine.state.device_table import DeviceTable
from steelyard.engine.state.device_usage import Floats, Indices, build_unused_mask

# Per unit of log(1 + link sum): links that are 1% stronger outweigh any fragmentation cost.
_LINK_WEIGHT = 1e4
# Exceeds the weight of any links.
_MIXED_MODEL_COST = 1e6
# One device from a set of n linked, unused devices costs this times 1 - 1/n.
_SPLIT_SET_COST = 0.1


def compute_costs(
    device_table: DeviceTable, requirement: DeviceRequirement, rows: Indices, losses: Floats, is_unused: Mask
) -> Floats:
    """Return each host's cost. `losses` and `is_unused` are by device index and host; inf does not fit."""
    fits = np.isfinite(losses)
    if requirement.device_count == 1:
        set_sizes = np.where(fits & is_unused, device_table.linked_set_sizes.take(rows, axis=1), np.inf).min(
            axis=0
        )
        takes_unused = is_unused[losses.argmin(axis=0), np.arange(len(rows))]
        costs: Floats = _SPLIT_SET_COST * (1 - 1 / set_sizes) * takes_unused
        return costs
    masks = (fits.astype(np.uint64) << np.arange(len(fits), dtype=np.uint64)[:, None]).sum(axis=0)
    keys = list(zip(map(device_table.layouts.__getitem__, rows.tolist()), masks.tolist(), strict=True))
    cost_by_key = {key: _compute_subset_cost(requirement, *key) for key in set(keys)}
    return np.array([cost_by_key[key] for key in keys])


def compute_host_cost(
    device_table: DeviceTable, requirement: DeviceRequirement, row: int, losses: Mapping[int, float]
) -> float:
    """Return `compute_costs` for one host. `losses` has the indices of the devices that fit."""
    if requirement.device_count > 1:
        return _compute_subset_cost(requirement, device_table.layouts[row], build_index_mask(losses))
    devices = device_table.get_host_devices(row)
    if not losses or not devices[min(losses, key=losses.__getitem__)].is_unused:
        return 0.0
    set_sizes = device_table.layouts[row].compute_set_sizes(build_unused_mask(devices))
    set_size = min(set_sizes[index] for index in losses if devices[index].is_unused)
    return float(_SPLIT_SET_COST * (1 - 1 / set_size))


def _compute_subset_cost(requirement: DeviceRequirement, layout: DeviceLayout, candidate_mask: int) -> float:
    tier = get_best_tier(
        SubsetQuery(layout, candidate_mask, requirement.device_count, requirement.same_numa, True)
    )
    if tier is None:
        return 0.0
    return _MIXED_MODEL_COST * tier.is_mixed - _LINK_WEIGHT * copysign(
        log1p(abs(tier.link_sum)), tier.link_sum
    )
