import pytest

from steelyard.agent import pci


@pytest.fixture(autouse=True)
def pci_device_factory(tmp_path, monkeypatch):
    """An empty sysfs in place of this machine's, and a way to add a device's files to it."""
    monkeypatch.setattr(pci, "PCI_DEVICES_DIRECTORY", tmp_path / "sysfs")

    def add_device(address, files):
        (pci.PCI_DEVICES_DIRECTORY / address).mkdir(parents=True)
        for name, value in files.items():
            (pci.PCI_DEVICES_DIRECTORY / address / name).write_text(f"{value}\n")

    return add_device
