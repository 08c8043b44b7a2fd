"""Enumerates the device subsets that can serve one entry, in order of preference."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, combinations
from math import comb
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.state.device_layout import DeviceLayout
from steelyard.engine.state.device_usage import Floats, Indices

DeviceSubset = tuple[int, ...]

# Enough to rank all subsets of 16 devices.
MAX_RANKED_SUBSETS = comb(16, 8)
_MAX_CACHED_BYTES = 32 * 2**20
_ENTRY_OVERHEAD_BYTES = 1_024


class SubsetQuery(NamedTuple):
    """Asks for `size` of the devices in the bitmask `candidate_mask`, on a host with `layout`."""

    layout: DeviceLayout
    candidate_mask: int
    size: int
    same_numa: bool
    prefers_one_model: bool


class SubsetTier(NamedTuple):
    """Subsets of equal topology. Each row of `subsets`, and any `size` devices of one of `groups`, is one."""

    is_mixed: bool
    link_sum: float
    subsets: NDArray[np.int8] | None = None
    groups: Sequence[Sequence[int]] = ()


class _TierCache:
    def __init__(self) -> None:
        self._tiers: dict[SubsetQuery, SubsetTier | None] = {}
        self._byte_count = 0

    def get_best_tier(self, query: SubsetQuery) -> SubsetTier | None:
        """Return the subsets with one model, if preferred and possible, and then the highest link sum."""
        if query not in self._tiers:
            if self._byte_count > _MAX_CACHED_BYTES:
                self._tiers, self._byte_count = {}, 0
            tier = self._tiers[query] = _find_best_tier(query)
            self._byte_count += _ENTRY_OVERHEAD_BYTES + query.layout.links.nbytes
            if tier and tier.subsets is not None:
                self._byte_count += tier.subsets.nbytes
        return self._tiers[query]


get_best_tier = _TierCache().get_best_tier


def select_best_subset(query: SubsetQuery, score_by_device: Mapping[int, float]) -> DeviceSubset | None:
    """Return the subset of the best tier with the highest score, or None if there is no subset."""
    tier = get_best_tier(query)
    if tier is None:
        return None
    get_score = score_by_device.__getitem__
    if tier.subsets is None:
        subsets = [sorted(group, key=get_score, reverse=True)[: query.size] for group in tier.groups]
    elif len(tier.subsets) <= 8:
        subsets = tier.subsets.tolist()
    else:
        scores = np.zeros(len(query.layout.links))
        scores[list(score_by_device)] = list(score_by_device.values())
        subsets = [tier.subsets[scores[tier.subsets].sum(axis=1).round(9).argmax()].tolist()]
    return tuple(max(subsets, key=lambda subset: round(sum(map(get_score, subset)), 9)))


def iter_ranked_subsets(query: SubsetQuery, score_by_device: Mapping[int, float]) -> Iterator[DeviceSubset]:
    """Yield the subsets by model, link sum and score. Above MAX_RANKED_SUBSETS, they are built greedily."""
    groups = [
        sorted(group, key=score_by_device.__getitem__, reverse=True)
        for group in _group_candidates(query, by_model=False)
    ]
    subsets = _list_subsets(groups, query.size, query.layout.links)
    scores = np.zeros(len(query.layout.links))
    scores[list(score_by_device)] = list(score_by_device.values())
    is_mixed = np.ptp(np.array(query.layout.model_codes)[subsets], axis=1) * query.prefers_one_model > 0
    link_sums = _sum_links(subsets, query.layout.links)
    for index in np.lexsort((-scores[subsets].sum(axis=1).round(9), -link_sums, is_mixed)):
        yield tuple(subsets[index].tolist())


def iter_distinct_subsets(
    devices: Sequence[int], count: int, equivalence_keys: Sequence[Hashable]
) -> Iterator[DeviceSubset]:
    """Yield the subsets of `count` `devices` in order, skipping those equivalent to an earlier one."""
    if count == 0:
        yield ()
        return
    while len(devices) >= count:
        first, *devices = devices
        for rest in iter_distinct_subsets(devices, count - 1, equivalence_keys):
            yield (first, *rest)
        devices = [device for device in devices if equivalence_keys[device] != equivalence_keys[first]]


def _find_best_tier(query: SubsetQuery) -> SubsetTier | None:
    layout, size = query.layout, query.size
    groups = _group_candidates(query, by_model=True) if query.prefers_one_model else []
    is_mixed = query.prefers_one_model and not groups
    groups = groups or _group_candidates(query, by_model=False)
    if not groups:
        return None
    if layout.has_uniform_links:
        return SubsetTier(is_mixed, layout.links.item(0, -1) * comb(size, 2), groups=groups)
    subsets = _list_subsets(groups, size, layout.links)
    link_sums = _sum_links(subsets, layout.links)
    return SubsetTier(is_mixed, float(link_sums.max()), subsets[link_sums == link_sums.max()].astype(np.int8))


def _group_candidates(query: SubsetQuery, *, by_model: bool) -> list[list[int]]:
    """Partition the candidates into groups that can each serve the whole entry."""
    layout = query.layout
    groups: dict[tuple[int, int], list[int]] = {}
    for index, (node, model) in enumerate(zip(layout.node_codes, layout.model_codes, strict=True)):
        if query.candidate_mask >> index & 1:
            groups.setdefault((node * query.same_numa, model * by_model), []).append(index)
    return [group for _, group in sorted(groups.items()) if len(group) >= query.size]


def _list_subsets(groups: Sequence[Sequence[int]], size: int, links: Floats) -> Indices:
    if sum(comb(len(group), size) for group in groups) <= MAX_RANKED_SUBSETS:
        return np.concatenate([np.array(group)[_list_combinations(len(group), size)] for group in groups])
    return np.concatenate([_build_greedy_subsets(np.array(group), size, links) for group in groups])


def _sum_links(subsets: Indices, links: Floats) -> Floats:
    membership = np.zeros((len(subsets), len(links)))
    np.put_along_axis(membership, subsets, 1, axis=1)
    # A matrix product of this size would wake the BLAS threads, which then spin for a long time.
    link_sums: Floats = (np.vecdot(np.vecmat(membership, links), membership) / 2).round(6)
    return link_sums


@lru_cache(maxsize=32)
def _list_combinations(size: int, count: int) -> NDArray[np.int8]:
    return np.fromiter(chain.from_iterable(combinations(range(size), count)), np.int8).reshape(-1, count)


def _build_greedy_subsets(group: Indices, count: int, links: Floats) -> Indices:
    """Return one subset per starting device, built by repeatedly adding the best-linked device."""
    group_links = links[np.ix_(group, group)]
    np.fill_diagonal(group_links, -np.inf)
    members = [np.arange(len(group))]
    link_totals = group_links.copy()
    for _ in range(count - 1):
        members.append(link_totals.argmax(axis=1))
        link_totals += group_links[members[-1]]
    return group[np.stack(members, axis=1)]
