"""Orders the device subsets that can serve one entry on one host."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from steelyard.engine.resources.devices.requirements import DeviceRequirement
from steelyard.engine.resources.devices.subsets import (
    DeviceSubset,
    SubsetQuery,
    iter_ranked_subsets,
    select_best_subset,
)
from steelyard.engine.state.device_layout import DeviceLayout, build_index_mask
from steelyard.engine.state.device_usage import Amounts, DeviceUsage, build_unused_mask

# Scores a device for an entry, given the amounts that would remain on it. Higher is better.
ScoreFunction = Callable[[DeviceUsage, Amounts], float]


class Preferences(NamedTuple):
    """With `preserves_topology`, several devices prefer one model, and one device the smallest linked set."""

    score_device: ScoreFunction
    layout: DeviceLayout
    preserves_topology: bool

    def iter_subsets(
        self, devices: Sequence[DeviceUsage], requirement: DeviceRequirement, scores: Mapping[int, float]
    ) -> Iterator[DeviceSubset]:
        """Yield subsets of the candidates, which are the keys of `scores`, best first."""
        if requirement.device_count > 1:
            query = SubsetQuery(
                self.layout,
                build_index_mask(scores),
                requirement.device_count,
                requirement.same_numa,
                self.preserves_topology,
            )
            if subset := select_best_subset(query, scores):
                yield subset
                yield from iter_ranked_subsets(query, scores)
            return
        indices = sorted(scores, key=scores.__getitem__, reverse=True)
        if self.preserves_topology and self.layout.has_links:
            # The score decides between used and unused devices, and the linked set among the unused.
            set_sizes = self.layout.compute_set_sizes(build_unused_mask(devices))
            unused = iter(
                sorted((index for index in indices if devices[index].is_unused), key=set_sizes.__getitem__)
            )
            indices = [next(unused) if devices[index].is_unused else index for index in indices]
        for index in indices:
            yield (index,)
