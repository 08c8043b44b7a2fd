import os
import shutil
import threading
from collections import namedtuple

import psutil
import pytest
from structlog.testing import capture_logs

from steelyard.agent import cpu, probe
from steelyard.agent.machine import Machine
from steelyard.agent.settings import Settings, build_settings
from steelyard.messages.codec import decode_message, encode_message
from steelyard.messages.reports import HostReport, Inventory


async def test_inventory_reports_totals_not_measured_usage(tmp_path):
    report = await Machine(Settings(disk_path=str(tmp_path))).collect_report()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert report.inventory == {
        "VCPU": Inventory(os.cpu_count()),
        "MEMORY_MB": Inventory(memory // 2**20, reserved=512),
        "DISK_GB": Inventory(shutil.disk_usage(tmp_path).total // 2**30),
    }
    assert report.instances is None
    assert decode_message(encode_message(report), HostReport) == report


async def test_settings_override_measured_inventory():
    inventory = {
        "VCPU": {"reserved": 1, "allocation_ratio": 4},
        "MEMORY_MB": {"total": 1000, "reserved": 0},
        "DISK_GB": {"total": 0},
        "PGPU": {"total": 4, "max_unit": 2},
    }
    report = await Machine(build_settings({"inventory": inventory}, {})).collect_report()
    assert report.inventory == {
        "VCPU": Inventory(os.cpu_count(), reserved=1, allocation_ratio=4),
        "MEMORY_MB": Inventory(1000),
        "PGPU": Inventory(4, max_unit=2),
    }


async def test_only_network_devices_provide_virtual_functions(pci_device_factory):
    pci_device_factory("0000:3b:00.0", {"class": "0x020000", "sriov_numvfs": 8, "sriov_totalvfs": 64})
    pci_device_factory("0000:3b:00.1", {"class": "0x020700", "sriov_numvfs": 4})
    pci_device_factory("0000:3b:02.0", {"class": "0x020000"})
    pci_device_factory("0000:af:00.0", {"class": "0x030200", "sriov_numvfs": 16})
    assert (await Machine(Settings()).collect_report()).inventory["SRIOV_NET_VF"] == Inventory(12)


async def test_missing_disk_path_yields_no_report(tmp_path):
    (tmp_path / "disks").mkdir()
    machine = Machine(Settings(disk_path=str(tmp_path / "disks")))
    (tmp_path / "disks").rmdir()
    assert await machine.collect_report() is None


def test_cpu_metrics_ignore_changes_below_threshold(monkeypatch):
    Times = namedtuple("Times", "user nice system irq softirq iowait idle")
    time_deltas = [Times(100, 50, 20, 10, 10, 20, 790)]
    now = [0.0]
    monkeypatch.setattr(psutil, "cpu_times", lambda: Times(*map(sum, zip(*time_deltas, strict=True))))
    monkeypatch.setattr(psutil, "cpu_freq", lambda: namedtuple("Speeds", "current max")(1234.5, 2600.0))
    monkeypatch.setattr(cpu, "monotonic", lambda: now[0])
    metrics = cpu.CpuMetrics()

    def advance_and_read(seconds, user):
        now[0] += seconds
        time_deltas.append(Times(user, 0, 4, 0, 0, 2, 94 - user))
        return metrics.read_metrics()

    initial_metrics = metrics.read_metrics()
    assert initial_metrics == {
        "cpu.percent": 0.21,
        "cpu.user.percent": 0.15,
        "cpu.kernel.percent": 0.04,
        "cpu.iowait.percent": 0.02,
        "cpu.idle.percent": 0.79,
        "cpu.frequency": 2600,
    }
    assert advance_and_read(60, user=18) == initial_metrics
    assert advance_and_read(60, user=21)["cpu.percent"] == 0.27  # A slow drift shows once it adds up.
    assert advance_and_read(5, user=81)["cpu.percent"] == 0.27
    assert advance_and_read(55, user=41)["cpu.percent"] == 0.67


async def test_hung_source_is_queried_once_and_late_result_is_discarded(monkeypatch):
    unblock_event, query_threads = threading.Event(), []

    def query_source():
        query_threads.append(threading.current_thread())
        unblock_event.wait()
        return len(query_threads)

    source = probe.Probe("libvirt", query_source)
    with monkeypatch.context() as patch, capture_logs() as logs:
        patch.setattr(probe, "TIMEOUT_S", 0.01)
        assert [await source.read_value() for _ in range(3)] == [None] * 3
    assert [(log["event"], log["reason"]) for log in logs] == [
        ("reading libvirt failed", "no response in 0.01 s")
    ]
    unblock_event.set()
    [hung_thread] = query_threads
    hung_thread.join()
    assert await source.read_value() == 2


@pytest.mark.parametrize("frequencies", [None, namedtuple("Speeds", "current max")(2100.4, 0.0)])
def test_cpu_frequency_falls_back_to_current_or_is_omitted(monkeypatch, frequencies):
    monkeypatch.setattr(psutil, "cpu_freq", lambda: frequencies)
    assert cpu.CpuMetrics().read_metrics().get("cpu.frequency") == (frequencies and 2100)
