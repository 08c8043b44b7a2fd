"""The column names of spreadsheets. Host lists and workloads share them."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

# Column keys by attribute. If a table has several keys of one attribute, the first one listed is used.
ATTRIBUTE_ALIASES = {
    attribute: tuple(aliases.split())
    for attribute, aliases in {
        "name": "hostname host fqdn name node nodename server servername hypervisor computenode machine",
        "instance": "vmname vm virtualmachine instancename instance guest",
        "zone": "zone availabilityzone az",
        "cell": "cell",
        "rack": "rack",
        "enabled": "enabled",
        "disabled": "disabled",
        "status": "status",
        "state": "state",
        "reason": "reason disabledreason",
        "traits": "traits",
        "cpu_vendor": "cpuvendor",
        "cpu_arch": "cpuarch cpuarchitecture architecture arch",
        "sockets": "sockets cpusockets socketcount physicalcpus",
        "cores_per_socket": "corespersocket corespercpu coressocket corescpu",
        "threads_per_core": "threadspercore threadscore",
        "instance_count": "vms vmcount runningvms instancecount guests",
        "gpus": "gpus gpu gpucount numgpu numgpus numberofgpus",
        "gpu_model": "gpumodel gputype gpuspec",
        "gpu_cores": "gpucores gpucorespercent",
        "gpu_milli": "gpumilli",
        "flavor": "flavor flavorname flavour instancetype",
        "project": "project projectid projectname tenant tenantid namespace",
        "group": "group servergroup",
        "group_policy": "grouppolicy",
        "priority": "priority",
        "preemptible": "preemptible spot",
        "preempt": "preempt",
        "reservation": "reservation",
        "count": "count quantity qty",
        "at": "at createdat created creationtime creationdate createtime creationtimestamp launchedat "
        "startedat starttime startdate start arrival arrivaltime submittime timestamp date time",
        "end": "deletedat deletiontime deletiondate deletetime deletiontimestamp terminatedat endedat "
        "finishedat endtime enddate end deleted",
        "lifetime": "lifetime duration runtime",
        "note": "note notes comment comments",
    }.items()
}
# The words for each resource, in the same order of precedence.
_RESOURCE_ALIASES = {
    "VCPU": "vcpus vcpu logicalcpus logicalcores logicalprocessors threads cputhreads "
    "cores cpucores physicalcores core cpus cpu",
    "MEMORY_MB": "memory ram mem physicalmemory physicalram",
    "DISK_GB": "disk localdisk localstorage storage local rootdisk root",
    "EPHEMERAL_GB": "ephemeral",
    "GPU_MEMORY": "gpumemory gpumem gpuram vram",
}
_RESOURCE_BY_WORD = {word: name for name, words in _RESOURCE_ALIASES.items() for word in words.split()}
_FIELD_BY_QUALIFIER = {
    "used": "used",
    "allocated": "used",
    "reserved": "reserved",
    "ratio": "allocation_ratio",
    "overcommit": "allocation_ratio",
    "oversubscription": "allocation_ratio",
}
_QUALIFIERS = "total|count|installed|capacity|requested|request|used|allocated|reserved"
_UNITS = "[mgt]i?b|milli|percent|pct"
_AMOUNT_COLUMN_PATTERN = re.compile(
    rf"(?P<prefix>{_QUALIFIERS}|numberof|noof|num)?(?P<word>{'|'.join(_RESOURCE_BY_WORD)})(?:size|space)?"
    rf"(?:in)?(?P<unit>{_UNITS})?(?:allocation|overcommit|oversubscription)??"
    rf"(?P<suffix>{_QUALIFIERS}|ratio|overcommit|oversubscription)?(?:in)?(?P<last_unit>{_UNITS})?"
)
_RESOURCE_HINT_PATTERNS = {
    "VCPU": re.compile("cpu|core|thread|processor"),
    "MEMORY_MB": re.compile("(?<![a-z])(mem(?!ber|o$)|ram)", re.IGNORECASE),
}
EXAMPLE_SIZE_COLUMNS = "vcpus, memory_gb, disk_gb"


class AmountColumn(NamedTuple):
    """A column that gives `field` of the inventory of `resource`. `word` and `unit` are from its heading."""

    key: str
    resource: str
    field: str = "total"
    word: str = ""
    unit: str | None = None


@lru_cache(maxsize=2**10)  # Thousands of inventory files have the same headings.
def to_column_key(heading: str) -> str:
    """Normalize `heading`, so that `Memory MB`, `memory_mb` and `Memory (MB)` have the same key."""
    return re.sub(r"[\W_]", "", heading.casefold().replace("%", "percent")) or "number" * ("#" in heading)


def find_attribute_columns(keys: Collection[str], attributes: Iterable[str]) -> dict[str, str]:
    """Map each of `attributes` that has a column among `keys` to that column's key."""
    return {
        attribute: key
        for attribute in attributes
        if (key := next((alias for alias in ATTRIBUTE_ALIASES[attribute] if alias in keys), None))
    }


def find_amount_columns(keys: Iterable[str]) -> list[AmountColumn]:
    """Return the columns among `keys` that give an amount of a resource, in order of precedence."""
    columns = []
    for match in filter(None, map(_AMOUNT_COLUMN_PATTERN.fullmatch, keys)):
        field = _FIELD_BY_QUALIFIER.get(match["suffix"]) or _FIELD_BY_QUALIFIER.get(match["prefix"], "total")
        unit = (match["unit"] or match["last_unit"] or "").replace("pct", "percent") or None
        # `CPU %` is a utilization, and a `Local` or `Root` without a unit is not a disk.
        if (field, unit) != ("total", "percent") and (unit or match["word"] not in ("local", "root")):
            columns.append(
                AmountColumn(match[0], _RESOURCE_BY_WORD[match["word"]], field, match["word"], unit)
            )
    return sorted(columns, key=lambda column: list(_RESOURCE_BY_WORD).index(column.word))


def find_similar_headings(headings: Mapping[str, str], resource: str) -> list[str]:
    """Return the `headings` that mention `resource`, which is VCPU or MEMORY_MB."""
    return [
        heading for heading in headings.values() if _RESOURCE_HINT_PATTERNS[resource].search(heading.lower())
    ]
