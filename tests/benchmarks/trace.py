"""Reads Alibaba's GPU cluster trace of 2023 as Steelyard's reports and requests.

The trace is the directory `data/csv` of github.com/hkust-adsl/kubernetes-scheduler-simulator.
"""

import csv
from pathlib import Path
from typing import Any, NamedTuple

POD_LISTS = ("default", "gpuspec33", "multigpu50", "gpushare100", "cpu250")
MILLI_PER_GPU = 1_000
# The trace gives no GPU's memory and sets no limit on the pods that share one.
_GPU_SPEC = {"memory_mb": 16_000, "slots": 100}


class Node(NamedTuple):
    name: str
    cpu_milli: int
    memory_mib: int
    gpu_count: int
    model: str

    def build_report(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "inventory": {"VCPU": {"total": self.cpu_milli}, "MEMORY_MB": {"total": self.memory_mib}},
            "devices": [
                {"id": str(index), "model": self.model, **_GPU_SPEC} for index in range(self.gpu_count)
            ],
        }


class Pod(NamedTuple):
    """`gpu_milli` is in thousandths of each GPU."""

    cpu_milli: int
    memory_mib: int
    gpu_count: int
    gpu_milli: int
    models: tuple[str, ...]
    is_best_effort: bool = False

    @property
    def total_gpu_milli(self) -> int:
        return self.gpu_count * self.gpu_milli

    def build_request(self, name: str) -> dict[str, Any]:
        request = {"instances": [name], "resources": {"VCPU": self.cpu_milli, "MEMORY_MB": self.memory_mib}}
        device_request = {
            "count": self.gpu_count,
            "memory_percent": self.gpu_milli / 10,
            "cores": self.gpu_milli // 10,
            "models": list(self.models),
        }
        return request | {"devices": [device_request]} if self.gpu_count else request


def read_nodes(trace_directory: Path, name: str = "gpu_node") -> list[Node]:
    return [
        Node(row["sn"], int(row["cpu_milli"]), int(row["memory_mib"]), int(row["gpu"]), row["model"])
        for row in _read_rows(trace_directory / f"openb_node_list_{name}.csv")
    ]


def read_pods(trace_directory: Path, name: str) -> list[Pod]:
    return [
        Pod(
            int(row["cpu_milli"]),
            int(row["memory_mib"]),
            int(row["num_gpu"]),
            int(row["gpu_milli"]),
            tuple(filter(None, row.get("gpu_spec", "").split("|"))),
            row.get("qos") == "BE",
        )
        for row in _read_rows(trace_directory / f"openb_pod_list_{name}.csv")
    ]


def _read_rows(path: Path) -> list[dict[str, str]]:
    if not path.is_file():
        raise SystemExit(f"{path}: no such file. Give the trace's directory of CSV files.")
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
