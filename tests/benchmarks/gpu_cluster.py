"""An embedded Steelyard for the GPU benchmarks, with independent accounting that checks each response."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from random import Random

import msgspec
import numpy as np

import steelyard
from steelyard.client.base import Client
from steelyard.messages.fleet_file import FleetFile
from tests.benchmarks.trace import MILLI_PER_GPU, Node, Pod

CONFIGS = {
    "defrag": {},
    "binpack": {"devices": {"policy": "binpack"}},
    "spread": {"devices": {"policy": "spread", "host_policy": "spread"}},
}


class InvalidResponseError(Exception):
    pass


class Cluster:
    """`capacity` and `allocated` are in thousandths of a GPU. `latencies_s` has one entry per placement."""

    def __init__(self, client: Client, nodes: Sequence[Node]) -> None:
        self._client = client
        self._node_index_by_name = {node.name: index for index, node in enumerate(nodes)}
        self._cpu = np.array([node.cpu_milli for node in nodes])
        self._memory = np.array([node.memory_mib for node in nodes])
        self._model = np.array([node.model for node in nodes])
        counts = np.array([node.gpu_count for node in nodes])
        self._free_gpu_milli = (np.arange(counts.max()) < counts[:, None]) * MILLI_PER_GPU
        self._placements: dict[str, tuple[Pod, int, list[int]]] = {}
        self.capacity = int(self._free_gpu_milli.sum())
        self.allocated = 0
        self.latencies_s: list[float] = []

    async def submit_pod(self, name: str, pod: Pod) -> bool:
        request, start_time = pod.build_request(name), time.perf_counter()
        try:
            response = await self._client.call("select_destinations", request)
        except steelyard.NoValidHost:
            if self._has_feasible_node(pod):
                raise InvalidResponseError(f"{pod} was refused, but it fits") from None
            return False
        self.latencies_s.append(time.perf_counter() - start_time)
        (selection,) = response["selections"]
        node, device_indices = (
            self._node_index_by_name[selection["host"]],
            [int(use["id"]) for use in selection["devices"]],
        )
        self._placements[name] = (pod, node, device_indices)
        self._record_usage(pod, node, device_indices, 1)
        is_overcommitted = min(self._cpu[node], self._memory[node], self._free_gpu_milli[node].min()) < 0
        if (
            is_overcommitted
            or len(set(device_indices)) != pod.gpu_count
            or (pod.models and self._model[node] not in pod.models)
        ):
            raise InvalidResponseError(f"{pod} does not fit {selection}")
        return True

    async def release_pod(self, name: str) -> None:
        await self._client.call("release", {"instances": [name]})
        self._record_usage(*self._placements.pop(name), -1)

    def _record_usage(self, pod: Pod, node: int, device_indices: list[int], sign: int) -> None:
        self._cpu[node] -= sign * pod.cpu_milli
        self._memory[node] -= sign * pod.memory_mib
        self._free_gpu_milli[node, device_indices] -= sign * pod.gpu_milli
        self.allocated += sign * pod.total_gpu_milli

    def _has_feasible_node(self, pod: Pod) -> bool:
        node_mask = (self._cpu >= pod.cpu_milli) & (self._memory >= pod.memory_mib)
        if pod.models:
            node_mask &= np.isin(self._model, pod.models)
        return bool(((self._free_gpu_milli[node_mask] >= pod.gpu_milli).sum(axis=1) >= pod.gpu_count).any())


@asynccontextmanager
async def create_empty_cluster(nodes: Sequence[Node], policy: str, seed: int) -> AsyncIterator[Cluster]:
    nodes = Random(seed).sample(nodes, len(nodes))
    fleet = msgspec.convert(
        {"config": CONFIGS[policy], "hosts": [node.build_report() for node in nodes]}, FleetFile
    )
    async with steelyard.embedded(fleet, seed=seed) as client:
        yield Cluster(client, nodes)
