"""Selects the winner and its alternates from ranked hosts."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import Final

from steelyard.engine.scheduling.ranking import Ranker
from steelyard.engine.state.columns import Mask
from steelyard.engine.state.fleet import Fleet

_CONTENDER_COUNT: Final = 3


class SelectionResult:
    def __init__(
        self,
        weight: float,
        top_rows: list[int],
        weighted_scores: Mapping[str, Sequence[float]],
        alternate_rows: list[int],
    ) -> None:
        self.row, self.weight = top_rows[0], weight
        # The winner, then the runners-up. The history records the first _CONTENDER_COUNT.
        self.top_rows = top_rows
        # By weigher: its part of the weight of each contender. Padding may follow.
        self.weighted_scores = weighted_scores
        self.alternate_rows = alternate_rows

    @property
    def contender_rows(self) -> list[int]:
        return self.top_rows[:_CONTENDER_COUNT]


def select_from_mask(ranker: Ranker, mask: Mask, fleet: Fleet, rng: Random) -> SelectionResult | None:
    """Rank the hosts of `mask` and select one. Return None if none of them is valid."""
    config = fleet.config
    subset_size, attempt_count = (
        max(config.filter_scheduler.host_subset_size, 1),
        config.scheduler.max_attempts,
    )
    rows, weights = ranker.rank_hosts(mask, max(subset_size + 1, attempt_count, _CONTENDER_COUNT))
    if not rows:
        return None
    if subset_size < len(rows) and weights[subset_size] == weights[subset_size - 1]:
        _shuffle_ties(ranker, rows, weights, weights[subset_size], rng)
    winner_rank = rng.choice(_find_strict_ties(ranker, rows[:subset_size])) if subset_size > 1 else 0
    if winner_rank:
        rows.insert(0, rows.pop(winner_rank))
    has_cells = len(fleet.hosts.cell.values) > 1
    scores, alternate_rows = ranker.describe_selection(rows, attempt_count - 1 if has_cells else 0)
    return SelectionResult(
        weights[winner_rank], rows, scores, alternate_rows if has_cells else rows[1:attempt_count]
    )


def _shuffle_ties(
    ranker: Ranker, rows: list[int], weights: list[float], tied_weight: float, rng: Random
) -> None:
    """Replace the `rows` that have `tied_weight` with random such hosts, so that workers do not collide."""
    tie_count = ranker.count_ties(tied_weight)
    tie_index = rng.randrange(tie_count)
    for rank, weight in enumerate(weights):
        if weight == tied_weight:
            rows[rank] = ranker.find_tied_row(weight, tie_index % tie_count)
            tie_index += 1


def _find_strict_ties(ranker: Ranker, rows: list[int]) -> list[int]:
    """Return the indices of the `rows` that equal the first in every strict weigher."""
    scores_by_weigher = ranker.compute_scores(rows)
    indices = list(range(len(rows)))
    for term in ranker.terms:
        if term.weigher.is_strict and (scores := scores_by_weigher.get(term.weigher.name)):
            indices = [index for index in indices if scores[index] == scores[0]]
    return indices
