"""Converts the devices selected for each entry into a selection's items and commit guards."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from steelyard.engine.resources.devices.backtracking import BacktrackingSearch
from steelyard.engine.resources.devices.device_cache import DeviceCache
from steelyard.engine.resources.devices.preferences import Preferences, ScoreFunction
from steelyard.engine.resources.devices.requirements import DeviceRequirement
from steelyard.engine.resources.devices.subsets import DeviceSubset
from steelyard.engine.state.device_usage import Amounts, DeviceUsage, compute_min_amounts
from steelyard.messages.reports import DeviceUse

# Device evaluations per search; this takes tens of milliseconds.
MAX_SEARCH_STEPS = 40_000
# Exceeds any score, so an init entry prefers a device that the instance already uses.
_ALLOCATED_DEVICE_BONUS = 1e12


class Assignment(NamedTuple):
    """`headroom` maps each used device's id to its free amounts at the instance's peak usage."""

    uses: tuple[DeviceUse, ...]
    headroom: dict[str, Amounts]
    # The search steps that it took.
    step_count: int = 0


class DeviceAssigner:
    """Assigns the entries of one request."""

    def __init__(
        self, requirements: Sequence[DeviceRequirement], init_requirements: Sequence[DeviceRequirement]
    ) -> None:
        self._requirements, self._init_requirements = requirements, init_requirements
        self._candidate_cache = DeviceCache[tuple[float, Amounts] | None]()

    def assign_devices(self, devices: Sequence[DeviceUsage], preferences: Preferences) -> Assignment | None:
        """Return the preferred assignment, or None if the search finds none."""
        if len(self._requirements) != 1 or self._init_requirements:
            return _search_assignment(devices, self._requirements, self._init_requirements, preferences)
        # The common case, which needs no search.
        requirement, score_device = self._requirements[0], preferences.score_device
        candidates = self._candidate_cache.get_values(
            devices, partial(_score_candidate, requirement, score_device), score_device
        )
        scores = {index: candidate[0] for index, candidate in enumerate(candidates) if candidate}
        subset = next(preferences.iter_subsets(devices, requirement, scores), None)
        if subset is None:
            return None
        uses, headroom = [], {}
        for index in sorted(subset):
            device_id, (_, free_cores, free_mb) = devices[index].device.id, devices[index].free
            candidate = candidates[index]
            assert candidate
            slots, cores, memory_mb = remaining = candidate[1]
            uses.append(DeviceUse(device_id, free_mb - memory_mb, free_cores - cores))
            # An entry without cores still needs a free core.
            headroom[device_id] = remaining if requirement.cores else Amounts(slots, cores - 1, memory_mb)
        return Assignment(tuple(uses), headroom)


def _search_assignment(
    devices: Sequence[DeviceUsage],
    requirements: Sequence[DeviceRequirement],
    init_requirements: Sequence[DeviceRequirement],
    preferences: Preferences,
) -> Assignment | None:
    uses: list[DeviceUse] = []
    headroom: dict[str, Amounts] = {}
    step_count = 0

    def score_init_device(device_usage: DeviceUsage, remaining: Amounts) -> float:
        return preferences.score_device(device_usage, remaining) + _ALLOCATED_DEVICE_BONUS * (
            device_usage.device.id in headroom
        )

    # Init entries run one at a time, so each is a separate search over the same devices.
    for phase in (requirements, *([requirement] for requirement in init_requirements)):
        search = BacktrackingSearch(devices, phase)
        subsets = search.find_best_assignment(
            preferences if phase is requirements else preferences._replace(score_device=score_init_device),
            MAX_SEARCH_STEPS,
        )
        step_count += MAX_SEARCH_STEPS - search.remaining_steps
        if subsets is None and len(phase) > 1:
            subsets = search.find_any_assignment(MAX_SEARCH_STEPS)
        if subsets is None:
            return None
        phase_uses = _build_device_uses(search, subsets, headroom)
        if phase is requirements:
            uses = phase_uses
        else:
            for use in phase_uses:
                _merge_init_use(uses, use)
    return Assignment(tuple(uses), headroom, step_count)


def apply_device_uses(devices: Sequence[DeviceUsage], uses: Sequence[DeviceUse]) -> list[DeviceUsage]:
    """Return a copy of `devices` with `uses` allocated."""
    by_id = {device_usage.device.id: device_usage for device_usage in devices}
    for use in uses:
        slots, cores, memory_mb = by_id[use.id].used
        used = Amounts(slots + 1, cores + use.cores, memory_mb + use.memory_mb)
        by_id[use.id] = by_id[use.id].replace_used(used)
    return list(by_id.values())


def _score_candidate(
    requirement: DeviceRequirement, score_device: ScoreFunction, device_usage: DeviceUsage
) -> tuple[float, Amounts] | None:
    """Return the device's score and its free amounts after the entry, or None if that does not fit."""
    remaining = requirement.compute_remaining(device_usage)
    if remaining is None:
        return None
    # An exclusive entry blocks every slot, but holds one.
    scored = Amounts(device_usage.size.slots - 1, *remaining[1:]) if requirement.exclusive else remaining
    return score_device(device_usage, scored), remaining


def _build_device_uses(
    search: BacktrackingSearch, subsets: list[DeviceSubset], headroom: dict[str, Amounts]
) -> list[DeviceUse]:
    """Return one item per entry and device, and lower `headroom` to the amounts that remain."""
    uses = []
    remaining_capacities = list(search.initial_capacities)
    for subset, amounts_by_device, sequence_number in zip(
        subsets, search.required_amounts, search.sequence_numbers, strict=True
    ):
        for index in sorted(subset):
            device_id, required = search.devices[index].device.id, amounts_by_device[index]
            remaining = remaining_capacities[index].subtract_amounts(required, sequence_number)
            assert required and remaining
            remaining_capacities[index] = remaining
            current_headroom = Amounts(remaining.slots, remaining.core_headroom, remaining.memory_mb)
            headroom[device_id] = (
                compute_min_amounts((headroom[device_id], current_headroom))
                if device_id in headroom
                else current_headroom
            )
            uses.append(DeviceUse(id=device_id, memory_mb=required.memory_mb, cores=required.cores))
    return uses


def _merge_init_use(uses: list[DeviceUse], init_use: DeviceUse) -> None:
    """Add the amount by which `init_use` exceeds its device's items in `uses` to the first of them."""
    existing_uses = [use for use in uses if use.id == init_use.id]
    if not existing_uses:
        uses.append(init_use)
        return
    first_use = existing_uses[0]
    uses[uses.index(first_use)] = DeviceUse(
        id=first_use.id,
        memory_mb=first_use.memory_mb
        + max(init_use.memory_mb - sum(use.memory_mb for use in existing_uses), 0),
        cores=first_use.cores + max(init_use.cores - sum(use.cores for use in existing_uses), 0),
    )
