"""The ranking kernel: scales, multiplies and sums the weighers' raw values, and finds the best hosts.

Hosts are processed in blocks of BLOCK_SIZE rows. For each block, a plan caches which hosts are valid, each
term's extreme values and the highest weight. A block is recomputed only when the journal or the candidate
mask shows a change in it, and all blocks are reweighed when a term's scale changes. Results therefore
always equal those of weighing every host.

A term that only looks up the host's pool changes with every claim in that pool. Such a partition term is
added last, and blocks cache the highest weight without it for each pool set, so they need no reweighing.

The functions run both interpreted and compiled (see util/jit.py), so they use only what numba
supports. They read columns by address: ranking.py validates each column and keeps it alive.
"""

import heapq
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.state.columns import BLOCK_SIZE
from steelyard.util.pointers import Pointer, to_byte_pointer, to_float_pointer, to_int_pointer

# A numpy structured array, or one of its records.
Table = Any

SCALE_FROM_MINIMUM, SCALE_FROM_ZERO, SCALE_NONE, SCALE_COST = range(4)
OPERAND_FLOATS, OPERAND_MASK, OPERAND_LOOKUP = range(3)
# A sort key is WEIGHT_KEY, 1 + 2t for the raw value of term t, or 2 + 2t for its negation.
WEIGHT_KEY = 0
# The weight without the partition term.
_BASE_WEIGHT_KEY = -1
ANY_CELL = -1

PLAN = np.dtype(
    [
        ("block_count", "i8"),
        # The first operands are filters: a valid host is in the mask, or reaches the coefficient.
        ("filter_count", "i8"),
        # The journal position that the cache reflects.
        ("version", "i8"),
        ("valid_count", "i8"),
        # The index of the partition term, or -1, and the length of its table.
        ("partition_term", "i8"),
        ("partition_count", "i8"),
        # The remaining fields are addresses. By block: the journal position of its last change.
        ("block_versions", "i8"),
        ("cell_codes", "i8"),
        # By block, one bit per host.
        ("candidate_bits", "i8"),
        ("valid_bits", "i8"),
        # By block: the number of valid hosts, and of those that have the highest weight (0 if unknown).
        ("valid_counts", "i8"),
        ("best_counts", "i8"),
        # By sort key and block: the highest value among valid hosts, or -inf.
        ("maxima", "i8"),
        # By partition and block: the highest weight without the partition term, or -inf.
        ("partition_maxima", "i8"),
    ]
)
TERM = np.dtype(
    [
        # The raw value is the sum of these operands. An empty range disables the term.
        ("first_operand", "i8"),
        ("end_operand", "i8"),
        ("scale", "i8"),
        ("max_score", "f8"),
        # The score of a host whose raw value is NaN; itself NaN if no valid host can have that value.
        ("missing_score", "f8"),
        ("multiplier", "f8"),
        # The address of a column that replaces `multiplier`, or 0.
        ("multipliers", "i8"),
        # With fewer valid hosts, the term gives every host 0.
        ("min_host_count", "i8"),
        # Set by the caller when raw values changed without a journal entry.
        ("is_stale", "i8"),
        # Set by the kernel. A score is `(value - low) * factor * multiplier`.
        ("low", "f8"),
        ("factor", "f8"),
    ]
)
# A column times `coefficient`. OPERAND_LOOKUP replaces the sum with `table[column]` unless that is NaN.
OPERAND = np.dtype([("kind", "i8"), ("column", "i8"), ("table", "i8"), ("coefficient", "f8")])

# On SCALE_COST the cheapest hosts score 1, and the others less than 0.4, in order of cost.
_COST_EPSILON = 1e-12
_COST_NUMERATOR, _COST_OFFSET = 0.02, 0.05
# The others' scores depend on the lowest cost rounded down to this step, so small changes leave them valid.
_COST_STEP = 1 / 16


# The primitives, which kernel_compiler.py replaces with machine instructions. In those that take a block's
# `values`, `bits` selects rows by their offset in the block.
def allocate_block() -> Pointer:
    """Return uninitialized floats for one block. The compiled form is on the caller's stack."""
    return [0.0] * BLOCK_SIZE


def count_rows(bits: int) -> int:
    """Return how many rows of a block to process. The compiled form is constant, which unrolls the loops."""
    return BLOCK_SIZE if bits < 0 else bits.bit_length()


def get_larger(left: float, right: float) -> float:
    """Neither argument may be NaN."""
    return left if left > right else right


def count_bits(bits: int) -> int:
    return (bits & 0xFFFF_FFFF_FFFF_FFFF).bit_count()


def find_lowest_bit(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def pack_flags(flags: Pointer) -> int:
    """Return the bits of the nonzero bytes of a block."""
    return sum(1 << offset for offset, flag in enumerate(flags[:BLOCK_SIZE]) if flag)


def select_at_least(values: Pointer, bits: int, minimum: float) -> int:
    """Return those of `bits` whose value is at least `minimum`, and therefore not NaN."""
    return sum(
        1 << offset for offset in range(count_rows(bits)) if bits >> offset & 1 and values[offset] >= minimum
    )


def find_signed_maximum(values: Pointer, bits: int, sign: float) -> float:
    """Return the highest of the values times `sign`, which must not be NaN; -inf if `bits` is 0."""
    return max(
        (sign * values[offset] for offset in range(count_rows(bits)) if bits >> offset & 1), default=-math.inf
    )


def rank_hosts(
    plans: Table, terms: Table, operands: Table, mask: NDArray[np.bool_], version: int, max_count: int
) -> tuple[list[int], list[float]]:
    """Update the cache to journal position `version`. Return the rows and weights of the best hosts.

    `mask` marks the candidate hosts. It is empty if they are the same as in the last call.
    """
    plan = plans[0]
    _refresh_blocks(plan, terms, operands, mask.ctypes.data if len(mask) else 0, version)
    top_hosts = _find_top_hosts(plan, terms, operands, WEIGHT_KEY, max_count, ANY_CELL)
    return [row for _, row in top_hosts], [weight for weight, _ in top_hosts]


def describe_selection(
    plans: Table, terms: Table, operands: Table, winner: int, second: int, third: int, alternate_count: int
) -> tuple[list[tuple[int, tuple[float, float, float]]], list[int]]:
    """Return each effective term's index and scores of three rows, and the winner's alternates."""
    plan = plans[0]
    scores = [
        (
            index,
            (
                _compute_score(terms[index], operands, winner),
                _compute_score(terms[index], operands, second),
                _compute_score(terms[index], operands, third),
            ),
        )
        for index in range(len(terms))
        if _has_effect(terms[index])
    ]
    cell, max_count = (
        to_int_pointer(plan["cell_codes"])[winner],
        alternate_count + 1 if alternate_count else 0,
    )
    cell_hosts = _find_top_hosts(plan, terms, operands, WEIGHT_KEY, max_count, cell)
    return scores, [row for _, row in cell_hosts if row != winner][:alternate_count]


def find_extreme_rows(
    plans: Table, terms: Table, operands: Table, max_count: int, first_key: int
) -> list[int]:
    """Return the `max_count` highest valid hosts by each sort key from `first_key` on."""
    return [
        row
        for key in range(first_key, 1 + 2 * len(terms))
        if _find_maximum(plans[0], key) > -math.inf
        for _, row in _find_top_hosts(plans[0], terms, operands, key, max_count, ANY_CELL)
    ]


def find_tied_host(plans: Table, terms: Table, operands: Table, weight: float, index: int) -> int:
    """Return the row of the host at `index` among those that have `weight`; for -1, return their number."""
    plan = plans[0]
    maxima, results = to_float_pointer(plan["maxima"]), allocate_block()
    best_counts, tie_count = to_int_pointer(plan["best_counts"]), 0
    for block in range(plan["block_count"]):
        is_counted = maxima[block] == weight and best_counts[block] > 0
        if is_counted and not 0 <= index < tie_count + best_counts[block]:
            tie_count += best_counts[block]
        elif maxima[block] >= weight:
            bits = _compute_sort_key(plan, terms, operands, WEIGHT_KEY, block, results)
            best_counts[block] = count_bits(select_at_least(results, bits, maxima[block]))
            for offset in range(count_rows(bits)):
                if bits >> offset & 1 and results[offset] == weight:
                    if tie_count == index:
                        return block * BLOCK_SIZE + offset
                    tie_count += 1
    return tie_count


def compute_scores(
    plans: Table, terms: Table, operands: Table, rows: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Return the scores of the valid hosts `rows` by term and host. A term without effect gets NaN."""
    scores = np.empty((len(terms), len(rows)))
    for index in range(len(terms)):
        for position in range(len(rows)):
            term, row = terms[index], int(rows[position])
            scores[index, position] = _compute_score(term, operands, row) if _has_effect(term) else math.nan
    return scores


def compute_weights(plans: Table, terms: Table, operands: Table) -> NDArray[np.float64]:
    """Return the weight of every host, with -inf for invalid ones."""
    plan = plans[0]
    results, weights = allocate_block(), np.full(plan["block_count"] * BLOCK_SIZE, -math.inf)
    for block in range(plan["block_count"]):
        bits = _compute_sort_key(plan, terms, operands, WEIGHT_KEY, block, results)
        for offset in range(count_rows(bits)):
            weights[block * BLOCK_SIZE + offset] = results[offset] if bits >> offset & 1 else -math.inf
    return weights


def _refresh_blocks(plan: Table, terms: Table, operands: Table, mask: int, version: int) -> None:
    block_count = int(plan["block_count"])
    block_versions, valid_counts = (
        to_int_pointer(plan["block_versions"]),
        to_int_pointer(plan["valid_counts"]),
    )
    candidate_bits, best_counts = to_int_pointer(plan["candidate_bits"]), to_int_pointer(plan["best_counts"])
    cached_version, plan["version"] = plan["version"], version
    valid_count, partition_term = 0, plan["partition_term"]
    for block in range(block_count):
        old_bits = candidate_bits[block]
        if mask:
            candidate_bits[block] = pack_flags(to_byte_pointer(mask + block * BLOCK_SIZE))
        if candidate_bits[block] != old_bits or (old_bits and block_versions[block] > cached_version):
            _filter_block(plan, operands, block)
            for index in range(len(terms)):
                if not terms[index]["is_stale"] and index != partition_term:
                    _update_extremes(plan, terms[index], operands, index, block)
            # Marks the block for reweighing.
            best_counts[block] = -1
        valid_count += valid_counts[block]
    plan["valid_count"], has_scale_changed = valid_count, False
    for index in range(len(terms)):
        if index == partition_term:
            continue
        if terms[index]["is_stale"]:
            terms[index]["is_stale"], has_scale_changed = 0, True
            for block in range(block_count):
                _update_extremes(plan, terms[index], operands, index, block)
        has_scale_changed |= _update_scale(plan, terms, index, valid_count)
    for block in range(block_count):
        if has_scale_changed or best_counts[block] < 0:
            _update_best_weight(plan, terms, operands, block)
    if partition_term >= 0:
        _add_partition_scores(plan, terms, operands, valid_count)


def _add_partition_scores(plan: Table, terms: Table, operands: Table, valid_count: int) -> None:
    """Scale the partition term, and derive each block's highest weight from those of its partitions."""
    index, block_count = int(plan["partition_term"]), int(plan["block_count"])
    term, maxima = terms[index], to_float_pointer(plan["maxima"])
    table = to_float_pointer(operands[term["end_operand"] - 1]["table"])
    high = negated_low = -math.inf
    for partition in range(plan["partition_count"]):
        if _find_block_maximum(plan, plan["partition_maxima"] + 8 * partition * block_count) > -math.inf:
            high, negated_low = get_larger(high, table[partition]), get_larger(negated_low, -table[partition])
    # The first block holds the extremes for all of them.
    maxima[(1 + 2 * index) * block_count], maxima[(2 + 2 * index) * block_count] = high, negated_low
    _update_scale(plan, terms, index, valid_count)
    for block in range(block_count):
        maxima[block], to_int_pointer(plan["best_counts"])[block] = -math.inf, 0
    for partition in range(plan["partition_count"]):
        base_weights = to_float_pointer(plan["partition_maxima"] + 8 * partition * block_count)
        excess = table[partition] - float(term["low"]) if table[partition] > term["low"] else 0.0
        score = excess * (float(term["factor"]) * float(term["multiplier"]))
        for block in range(block_count):
            maxima[block] = get_larger(maxima[block], base_weights[block] + score)


def _find_top_hosts(
    plan: Table, terms: Table, operands: Table, key: int, max_count: int, cell: int
) -> list[tuple[float, int]]:
    """Return (value, row) of the `max_count` valid hosts in `cell` that are highest by sort key `key`.

    The highest comes first. Of equal hosts, the lowest rows are returned.
    """
    block_count, max_count = int(plan["block_count"]), min(max_count, int(plan["valid_count"]))
    # Heap entries are (value, -row). A placeholder beats every invalid host.
    top_hosts = [(-math.inf, 1)] * max_count
    if not max_count:
        return top_hosts
    maxima = to_float_pointer(plan["maxima"] + 8 * key * block_count)
    results, cell_codes = allocate_block(), to_int_pointer(plan["cell_codes"])
    top_blocks = [(-math.inf, 1)] * min(max_count if cell == ANY_CELL else 4 * max_count, block_count)
    threshold = top_blocks[0]
    for block in range(block_count):
        if maxima[block] > threshold[0]:
            heapq.heapreplace(top_blocks, (maxima[block], -block * BLOCK_SIZE))
            threshold = top_blocks[0]
    # Read the best blocks in descending order, and then any other that can still contribute.
    _sort_heap(top_blocks)
    # The last of `max_count` blocks has a host that bounds the result from below.
    floor = threshold[0] if cell == ANY_CELL and max_count <= block_count else -math.inf
    lowest = top_hosts[0]
    for position in range(len(top_blocks) + block_count):
        if position < len(top_blocks):
            bound = top_blocks[position]
        elif lowest >= threshold:
            break
        else:
            bound = (maxima[position - len(top_blocks)], (len(top_blocks) - position) * BLOCK_SIZE)
            if bound >= threshold:
                continue
        if bound > lowest:
            start = -bound[1]
            bits = _compute_sort_key(plan, terms, operands, key, start // BLOCK_SIZE, results)
            bits = select_at_least(results, bits, get_larger(floor, lowest[0]))
            while bits:
                offset = find_lowest_bit(bits)
                bits ^= 1 << offset
                is_in_cell = cell == ANY_CELL or cell_codes[start + offset] == cell
                if is_in_cell and (results[offset], -start - offset) > lowest:
                    heapq.heapreplace(top_hosts, (results[offset], -start - offset))
                    lowest = top_hosts[0]
    _sort_heap(top_hosts)
    return [(value, -negated_row) for value, negated_row in top_hosts if negated_row <= 0]


def _sort_heap(heap: list[tuple[float, int]]) -> None:
    """Sort `heap` in descending order. numba compiles this much faster than `list.sort`."""
    entries = [heapq.heappop(heap) for _ in range(len(heap))]
    while entries:
        heap.append(entries.pop())


def _filter_block(plan: Table, operands: Table, block: int) -> None:
    bits = to_int_pointer(plan["candidate_bits"])[block]
    for index in range(plan["filter_count"] if bits else 0):
        operand = operands[index]
        if operand["kind"] == OPERAND_MASK:
            bits &= pack_flags(to_byte_pointer(operand["column"] + block * BLOCK_SIZE))
        else:
            values = to_float_pointer(operand["column"] + 8 * block * BLOCK_SIZE)
            bits = select_at_least(values, bits, float(operand["coefficient"]))
    to_int_pointer(plan["valid_bits"])[block] = bits
    to_int_pointer(plan["valid_counts"])[block] = count_bits(bits)


def _read_values(term: Table, operands: Table, start: int, row_count: int, values: Pointer) -> Pointer:
    """Return a pointer to the raw values of `term` for `row_count` rows from row `start`.

    Unless they are a single column, they are stored in `values`.
    """
    operand = operands[term["first_operand"]]
    is_single_operand = term["end_operand"] == term["first_operand"] + 1
    if is_single_operand and operand["kind"] == OPERAND_FLOATS and operand["coefficient"] == 1:
        return to_float_pointer(operand["column"] + 8 * start)
    for offset in range(row_count):
        values[offset] = 0.0
    for index in range(term["first_operand"], term["end_operand"]):
        operand = operands[index]
        coefficient = float(operand["coefficient"])
        if operand["kind"] == OPERAND_FLOATS:
            column = to_float_pointer(operand["column"] + 8 * start)
            for offset in range(row_count):
                values[offset] += coefficient * column[offset]
        elif operand["kind"] == OPERAND_MASK:
            flags = to_byte_pointer(operand["column"] + start)
            for offset in range(row_count):
                values[offset] += coefficient if flags[offset] else 0.0
        else:
            codes, table = to_int_pointer(operand["column"] + 8 * start), to_float_pointer(operand["table"])
            for offset in range(row_count):
                entry = table[codes[offset]]
                values[offset] = values[offset] if math.isnan(entry) else entry
    return values


def _update_extremes(plan: Table, term: Table, operands: Table, index: int, block: int) -> None:
    bits = to_int_pointer(plan["valid_bits"])[block]
    high = negated_low = -math.inf
    if bits and term["scale"] != SCALE_NONE and term["end_operand"] > term["first_operand"]:
        values = _read_values(term, operands, block * BLOCK_SIZE, count_rows(bits), allocate_block())
        if not math.isnan(term["missing_score"]):
            bits = select_at_least(values, bits, -math.inf)
        high, negated_low = find_signed_maximum(values, bits, 1.0), find_signed_maximum(values, bits, -1.0)
    maxima, block_count = to_float_pointer(plan["maxima"]), int(plan["block_count"])
    maxima[(1 + 2 * index) * block_count + block] = high
    maxima[(2 + 2 * index) * block_count + block] = negated_low


def _find_maximum(plan: Table, key: int) -> float:
    return _find_block_maximum(plan, plan["maxima"] + 8 * key * plan["block_count"])


def _find_block_maximum(plan: Table, address: int) -> float:
    values, maximum = to_float_pointer(address), -math.inf
    for block in range(plan["block_count"]):
        maximum = get_larger(maximum, values[block])
    return maximum


def _update_scale(plan: Table, terms: Table, index: int, valid_count: int) -> bool:
    """Set `low` and `factor` of the term at `index`, and return whether all blocks need reweighing."""
    term = terms[index]
    low, factor = 0.0, float(term["max_score"])
    if valid_count < term["min_host_count"] or term["end_operand"] == term["first_operand"]:
        factor = 0.0
    elif term["scale"] == SCALE_COST:
        low = -_find_maximum(plan, 2 + 2 * index)
    elif term["scale"] != SCALE_NONE:
        low = -_find_maximum(plan, 2 + 2 * index) if term["scale"] == SCALE_FROM_MINIMUM else 0.0
        high = _find_maximum(plan, 1 + 2 * index)
        low, factor = (low, factor / (high - low)) if high > low else (0.0, 0.0)
    has_changed = bool(low != term["low"] or factor != term["factor"])
    if (
        has_changed
        and term["scale"] == SCALE_COST
        and factor == term["factor"]
        and _round_cost(low) == _round_cost(float(term["low"]))
    ):
        _mark_cheapest_blocks(plan, index, get_larger(low, float(term["low"])))
        has_changed = False
    term["low"], term["factor"] = low, factor
    return has_changed


def _round_cost(cost: float) -> float:
    return float(np.floor((cost + _COST_EPSILON) / _COST_STEP)) * _COST_STEP


def _mark_cheapest_blocks(plan: Table, index: int, max_cost: float) -> None:
    """Mark for reweighing the blocks in which the term at `index` has a cost of at most `max_cost`."""
    negated_costs = to_float_pointer(plan["maxima"] + 8 * (2 + 2 * index) * plan["block_count"])
    for block in range(plan["block_count"]):
        if -negated_costs[block] - max_cost < _COST_EPSILON:
            to_int_pointer(plan["best_counts"])[block] = -1


def _has_effect(term: Table) -> bool:
    return bool(term["factor"] != 0 or not math.isnan(term["missing_score"]))


def _compute_score(term: Table, operands: Table, row: int) -> float:
    results = allocate_block()
    results[0] = 0.0
    _add_scores(term, operands, row, 1, results)
    return float(results[0])


def _add_scores(term: Table, operands: Table, start: int, row_count: int, results: Pointer) -> None:
    """Add to `results` the scores that `term` gives to `row_count` rows from row `start`."""
    low, factor, missing_score = float(term["low"]), float(term["factor"]), float(term["missing_score"])
    values = _read_values(term, operands, start, row_count, allocate_block())
    if term["scale"] in (SCALE_FROM_ZERO, SCALE_COST) or not math.isnan(missing_score):
        is_cost, scaled_values = term["scale"] == SCALE_COST, allocate_block()
        for offset in range(row_count if not math.isnan(missing_score) else 0):
            results[offset] += missing_score if math.isnan(values[offset]) else 0.0
        for offset in range(row_count):
            scaled_values[offset] = values[offset] - low if values[offset] > low else 0.0
        rounded_low = _round_cost(low)
        for offset in range(row_count if is_cost else 0):
            scaled_values[offset] = (
                1.0
                if scaled_values[offset] < _COST_EPSILON
                else _COST_NUMERATOR / (values[offset] - rounded_low + _COST_OFFSET)
            )
        values, low = scaled_values, 0.0
    if term["multipliers"]:
        multipliers = to_float_pointer(term["multipliers"] + 8 * start)
        for offset in range(row_count):
            results[offset] += (values[offset] - low) * (factor * multipliers[offset])
    else:
        coefficient = factor * float(term["multiplier"])
        for offset in range(row_count):
            results[offset] += (values[offset] - low) * coefficient


def _compute_sort_key(
    plan: Table, terms: Table, operands: Table, key: int, block: int, results: Pointer
) -> int:
    """Store the sort key `key` of the hosts of `block` in `results`. Return the bits of valid hosts."""
    bits = to_int_pointer(plan["valid_bits"])[block]
    if not bits:
        return 0
    start, row_count = block * BLOCK_SIZE, count_rows(bits)
    for offset in range(row_count):
        results[offset] = 0.0
    if key <= WEIGHT_KEY:
        partition_term = plan["partition_term"]
        for position in range(len(terms) + (1 if key == WEIGHT_KEY and partition_term >= 0 else 0)):
            index = position if position < len(terms) else partition_term
            if position != partition_term and _has_effect(terms[index]):
                _add_scores(terms[index], operands, start, row_count, results)
    else:
        values = _read_values(terms[(key - 1) // 2], operands, start, row_count, allocate_block())
        for offset in range(row_count):
            results[offset] = values[offset] if key % 2 else -values[offset]
    return int(bits)


def _update_best_weight(plan: Table, terms: Table, operands: Table, block: int) -> None:
    results, is_partitioned = allocate_block(), plan["partition_term"] >= 0
    key = _BASE_WEIGHT_KEY if is_partitioned else WEIGHT_KEY
    best_weight, bits = -math.inf, _compute_sort_key(plan, terms, operands, key, block, results)
    if is_partitioned:
        column = operands[terms[plan["partition_term"]]["end_operand"] - 1]["column"]
        codes, maxima = (
            to_int_pointer(column + 8 * block * BLOCK_SIZE),
            to_float_pointer(plan["partition_maxima"]),
        )
        for partition in range(plan["partition_count"]):
            partition_bits = 0
            for offset in range(count_rows(bits)):
                partition_bits |= (1 << offset) if codes[offset] == partition else 0
            partition_bits &= bits
            maxima[partition * plan["block_count"] + block] = (
                find_signed_maximum(results, partition_bits, 1.0) if partition_bits else -math.inf
            )
        return
    if bits:
        best_weight = find_signed_maximum(results, bits, 1.0)
        bits = select_at_least(results, bits, best_weight)
    to_float_pointer(plan["maxima"])[block] = best_weight
    to_int_pointer(plan["best_counts"])[block] = count_bits(bits)
