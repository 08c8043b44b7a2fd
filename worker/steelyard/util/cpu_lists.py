"""CPU and NUMA node lists such as `0-3,^2`, as Linux, libvirt and Nova write them."""

import re
from collections.abc import Iterable
from itertools import groupby

_RANGE_PATTERN = re.compile(r"(\^?)\s*([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?")


def parse_cpu_list(text: str, all_cpus: frozenset[int] = frozenset()) -> frozenset[int]:
    """Return the ids in `text`. A leading exclusion applies to `all_cpus`. Raises ValueError if malformed."""
    included = set(all_cpus) if text.strip().startswith("^") else set()
    excluded: set[int] = set()
    for term in filter(None, map(str.strip, text.split(","))):
        if not (match := _RANGE_PATTERN.fullmatch(term)) or int(match[2]) > int(match[3] or match[2]):
            raise ValueError("must be a CPU list such as 0-3,^2")
        (excluded if match[1] else included).update(range(int(match[2]), int(match[3] or match[2]) + 1))
    return frozenset(included - excluded)


def format_cpu_list(cpus: Iterable[int]) -> str:
    """Return `cpus` as sorted ranges, such as `0-1,3`."""
    runs = (
        [cpu for _, cpu in run]
        for _, run in groupby(enumerate(sorted(cpus)), key=lambda item: item[1] - item[0])
    )
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
