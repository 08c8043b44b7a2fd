"""The models, NUMA nodes and links of one host's devices. A set of devices is a bitmask of their indices."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np

from steelyard.engine.state.device_usage import Floats
from steelyard.messages import limits
from steelyard.messages.reports import Device

# Linked sets are distinguished at this many link strengths.
_MAX_LINK_LEVELS = 4
_MAX_CACHED_MASKS = 16


class DeviceLayout:
    """Shared by all hosts with the same layout. `model_codes` and `node_codes` are by device index."""

    def __init__(self, model_codes: tuple[int, ...], node_codes: tuple[int, ...], links: Floats) -> None:
        self.model_codes, self.node_codes, self.links = model_codes, node_codes, links
        self._strengths = np.unique(links[~np.eye(len(links), dtype=bool)])
        self.has_links = bool(self._strengths.any())
        self.has_uniform_links = len(self._strengths) <= 1
        self.has_mixed_models = any(model_codes)
        self._set_sizes: dict[int, list[float]] = {}

    def compute_set_sizes(self, unused_mask: int) -> list[float]:
        """Return the size of each device's set of linked devices within `unused_mask`; 1 if it has none.

        The fractional part orders equal sets by the size of their more strongly linked subsets.
        """
        if unused_mask not in self._set_sizes:
            if len(self._set_sizes) >= _MAX_CACHED_MASKS:
                self._set_sizes.clear()
            sizes = self._set_sizes[unused_mask] = [1.0] * len(self.links)
            for level, neighbor_masks in enumerate(self._neighbor_masks):
                for component in _find_components(neighbor_masks, unused_mask):
                    for index in component:
                        sizes[index] += (len(component) - 1) / limits.DEVICES_PER_HOST**level
        return self._set_sizes[unused_mask]

    @cached_property
    def _neighbor_masks(self) -> list[list[int]]:
        """For each link strength, ascending, the devices that each device reaches at that strength."""
        # The weakest of several strengths is no link, or a baseline that all pairs have.
        strengths = self._strengths if self.has_uniform_links else self._strengths[1:]
        return [
            [build_index_mask(np.flatnonzero(links >= strength).tolist()) for links in self.links]
            for strength in strengths[strengths > 0][:_MAX_LINK_LEVELS]
        ]


_LAYOUTS: WeakValueDictionary[Hashable, DeviceLayout] = WeakValueDictionary()


def build_layout(devices: Sequence[Device]) -> DeviceLayout:
    index_by_id = {device.id: index for index, device in enumerate(devices)}
    models = list(dict.fromkeys(device.model for device in devices))
    nodes = sorted({-1 if device.numa is None else device.numa for device in devices})
    model_codes = tuple(models.index(device.model) for device in devices)
    node_codes = tuple(nodes.index(-1 if device.numa is None else device.numa) for device in devices)
    reported_links = np.full((len(devices), len(devices)), np.nan)
    for index, device in enumerate(devices):
        for other_id, strength in device.links.items():
            if index_by_id.get(other_id, index) != index:
                reported_links[index, index_by_id[other_id]] = strength
    key = (model_codes, node_codes, reported_links.tobytes())
    layout = _LAYOUTS.get(key)
    if layout is None:
        links = np.nan_to_num(np.fmax(reported_links, reported_links.T))
        layout = _LAYOUTS[key] = DeviceLayout(model_codes, node_codes, links)
    return layout


def build_index_mask(indices: Iterable[int]) -> int:
    return sum([1 << index for index in indices])


def _find_components(neighbor_masks: list[int], mask: int) -> list[list[int]]:
    """Return the connected components of the devices in `mask`."""
    components = []
    while mask:
        component = [mask.bit_length() - 1]
        mask ^= 1 << component[0]
        for index in component:
            while neighbor_mask := neighbor_masks[index] & mask:
                component.append(neighbor_mask.bit_length() - 1)
                mask ^= 1 << component[-1]
        components.append(component)
    return components
