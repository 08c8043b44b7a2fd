"""The real nvidia-ml-py runs here, over a mock of the driver's C library."""

from dataclasses import dataclass, field

import psutil
import pynvml
import pytest
from structlog.testing import capture_logs

from steelyard.agent import nvml
from steelyard.agent.machine import Machine
from steelyard.agent.nvml import read_gpus
from steelyard.agent.settings import Settings
from steelyard.messages.reports import Device
from steelyard.util.retry import FailureLogger

MIB = 2**20


@dataclass
class FakeGpu:
    uuid: str
    bus: int = 0x3B
    has_nvlink: bool = False
    socket: int = 0
    remap_pending: int = 0
    remap_failed: int = 0
    retirement_pending: int = 0
    mig: int = 0
    errors: dict = field(default_factory=dict)


def make_pointer_writer(**fields):
    """A C function's body: writes each result through the pointer that follows the handle."""

    def write_fields(pointer):
        for name, value in fields.items():
            setattr(getattr(pointer, "_obj", pointer), name, value)

    return write_fields


class FakeNvmlDriver:
    """Implements libnvidia-ml's functions. A handle points at the GPU's index."""

    def __init__(self):
        self.gpus = []
        self.missing_functions = set()
        self.init_error = 0
        self.reference_count = 0

    def __getattr__(self, name):
        if name in self.missing_functions or name not in self.build_output_writers(FakeGpu("")):
            raise AttributeError(name)

        def query_device(handle, *pointers):
            gpu = self.get_gpu(handle)
            for write_fields, pointer in zip(self.build_output_writers(gpu)[name], pointers, strict=False):
                write_fields(pointer)
            return gpu.errors.get(name, gpu.errors.get("*", 0))

        return query_device

    @staticmethod
    def build_output_writers(gpu):
        return {
            "nvmlDeviceGetUUID": [make_pointer_writer(value=gpu.uuid.encode())],
            "nvmlDeviceGetName": [make_pointer_writer(value=b"NVIDIA A100-SXM4-40GB")],
            "nvmlDeviceGetMemoryInfo_v2": [
                make_pointer_writer(total=40_960 * MIB, reserved=600 * MIB, used=30_000 * MIB)
            ],
            "nvmlDeviceGetMemoryInfo": [make_pointer_writer(total=40_536 * MIB, used=30_000 * MIB)],
            "nvmlDeviceGetPciInfo_v3": [make_pointer_writer(domain=0, bus=gpu.bus, device=0)],
            "nvmlDeviceGetRemappedRows": [
                make_pointer_writer(value=rows) for rows in (3, 1, gpu.remap_pending, gpu.remap_failed)
            ],
            "nvmlDeviceGetRetiredPagesPendingStatus": [make_pointer_writer(value=gpu.retirement_pending)],
            "nvmlDeviceGetMigMode": [make_pointer_writer(value=gpu.mig), make_pointer_writer(value=1)],
        }

    def get_gpu(self, handle):
        return self.gpus[pynvml.cast(handle, pynvml.POINTER(pynvml.c_uint))[0]]

    def nvmlInitWithFlags(self, _flags):
        self.reference_count += not self.init_error
        return self.init_error

    def nvmlShutdown(self):
        self.reference_count -= 1
        return 0

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.gpus)
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        handle._obj.contents = pynvml.cast(pynvml.pointer(index), pynvml.c_nvmlDevice_t).contents
        return self.gpus[index.value].errors.get("*", 0)

    def nvmlDeviceGetP2PStatus(self, handle, peer_handle, capability, status):
        is_linked = self.get_gpu(handle).has_nvlink and self.get_gpu(peer_handle).has_nvlink
        is_supported = is_linked or capability != pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        status._obj.value = (
            pynvml.NVML_P2P_STATUS_OK if is_supported else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED
        )
        return 0

    def nvmlDeviceGetTopologyCommonAncestor(self, handle, peer_handle, level):
        is_same_socket = self.get_gpu(handle).socket == self.get_gpu(peer_handle).socket
        level._obj.value = pynvml.NVML_TOPOLOGY_HOSTBRIDGE if is_same_socket else pynvml.NVML_TOPOLOGY_SYSTEM
        return 0


@pytest.fixture
def driver(monkeypatch):
    driver = FakeNvmlDriver()
    monkeypatch.setattr(pynvml, "nvmlLib", driver)
    monkeypatch.setattr(nvml, "_failure_logger", FailureLogger.for_operation("reading a GPU"))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return driver


def test_gpu_reports_totals_not_measured_usage(driver, pci_device_factory):
    driver.gpus = [FakeGpu("GPU-a", bus=0xAF)]
    pci_device_factory("0000:af:00.0", {"numa_node": 1})
    assert read_gpus() == [
        Device("GPU-a", memory_mb=40_960, model="NVIDIA A100-SXM4-40GB", used_memory_mb=600, numa=1)
    ]
    assert driver.reference_count == 0


def test_machine_without_numa_has_all_gpus_on_node_zero(driver, pci_device_factory):
    driver.gpus = [FakeGpu("GPU-a")]
    pci_device_factory("0000:3b:00.0", {"numa_node": -1})
    assert read_gpus()[0].numa == 0


def test_nvlink_scores_above_host_bridge_and_cross_socket_has_no_link(driver):
    driver.gpus = [
        FakeGpu("a", has_nvlink=True),
        FakeGpu("b", has_nvlink=True),
        FakeGpu("c"),
        FakeGpu("d", socket=1),
    ]
    assert [gpu.links for gpu in read_gpus()] == [{"b": 100, "c": 20}, {"c": 20}, {}, {}]


@pytest.mark.parametrize("fault", ["remap_pending", "remap_failed", "retirement_pending", "mig"])
def test_faulty_or_partitioned_gpu_is_unhealthy(driver, fault):
    driver.gpus = [FakeGpu("a", **{fault: 1}), FakeGpu("b")]
    assert [gpu.healthy for gpu in read_gpus()] == [False, True]


def test_gpu_is_healthy_when_health_queries_are_unsupported(driver):
    driver.missing_functions = {"nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetRemappedRows"}
    unsupported = ("nvmlDeviceGetMigMode", "nvmlDeviceGetRetiredPagesPendingStatus")
    driver.gpus = [FakeGpu("a", errors=dict.fromkeys(unsupported, pynvml.NVML_ERROR_NOT_SUPPORTED))]
    [gpu] = read_gpus()
    assert (gpu.memory_mb, gpu.used_memory_mb, gpu.healthy) == (40_536, 0, True)


def fail_memory_queries(error):
    return dict.fromkeys(("nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2"), error)


def test_mig_parent_that_hides_its_memory_is_listed_as_unhealthy(driver):
    driver.gpus = [FakeGpu("a", mig=1, errors=fail_memory_queries(pynvml.NVML_ERROR_NO_PERMISSION))]
    assert [(gpu.id, gpu.healthy) for gpu in read_gpus()] == [("a", False)]


def test_gpu_with_unified_memory_has_host_memory_and_one_slot(driver):
    driver.gpus = [FakeGpu("a", errors=fail_memory_queries(pynvml.NVML_ERROR_NOT_SUPPORTED))]
    [gpu] = read_gpus()
    assert (gpu.memory_mb, gpu.slots, gpu.healthy) == (psutil.virtual_memory().total // MIB, 1, True)


def test_unreadable_gpu_is_logged_once(driver):
    driver.gpus = [FakeGpu("a"), FakeGpu("b", errors={"*": pynvml.NVML_ERROR_GPU_IS_LOST})]
    with capture_logs() as logs:
        assert [gpu.id for gpu in read_gpus() + read_gpus()] == ["a", "a"]
    assert [log["reason"] for log in logs] == ["GPU 1: NVML error 15 (NVMLError_GpuIsLost)"]


async def collect_device_health(machine):
    return {gpu.id: gpu.healthy for gpu in (await machine.collect_report()).devices}


@pytest.mark.parametrize("failing_function", ["*", "nvmlDeviceGetRemappedRows"])
async def test_lost_gpu_is_listed_as_unhealthy_until_it_recovers(driver, failing_function):
    driver.gpus = [FakeGpu("a"), FakeGpu("b")]
    machine = Machine(Settings())
    assert await collect_device_health(machine) == {"a": True, "b": True}
    driver.gpus[0].errors = {failing_function: pynvml.NVML_ERROR_GPU_IS_LOST}
    assert await collect_device_health(machine) == {"a": False, "b": True}
    driver.gpus = [FakeGpu("b"), FakeGpu("a")]
    assert await collect_device_health(machine) == {"a": True, "b": True}


@pytest.mark.parametrize(
    "error", [pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, pynvml.NVML_ERROR_DRIVER_NOT_LOADED]
)
async def test_driver_failure_marks_every_gpu_unhealthy(driver, error):
    driver.gpus = [FakeGpu("a"), FakeGpu("b")]
    machine = Machine(Settings())
    await machine.collect_report()
    driver.init_error = error
    assert await collect_device_health(machine) == {"a": False, "b": False}


async def test_host_without_driver_has_no_gpus_and_logs_nothing(driver):
    driver.init_error = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    with capture_logs() as logs:
        assert await collect_device_health(Machine(Settings())) == {}
    assert logs == []
