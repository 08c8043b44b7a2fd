"""Compares hardware fitting with nova-compute's on random hosts. It needs no servers."""

import json
import subprocess
from collections import Counter
from random import Random

import pytest

from tests.benchmarks import nova_peer as peer
from tests.benchmarks.nova_schedulers import STEELYARD_PYTHON
from tests.nova_integration import numa_hardware

# The listed seeds reach rare paths: a greedy PCI allocation, and fits that nova-compute cannot record.
SEEDS = (*range(1_000), 2510, 3452, 3456, 3510, 4930)
GUESTS_PER_HOST = 5


def generate_case(objects, seed):
    """Return a host with a sequence of guests, and whether nova-compute accepts each in turn."""
    from nova.virt import hardware

    rng = Random(seed)
    topology = numa_hardware.generate_topology(rng, rng.choice(("split", "split", "split", "legacy")))
    pools = objects.PciDevicePoolList(objects=numa_hardware.generate_pci_pools(rng, len(topology)))
    ratios = {"cpu_allocation_ratio": rng.choice((1.0, 4.0)), "ram_allocation_ratio": rng.choice((1.0, 1.5))}
    case = {"topology": topology._to_json(), "pools": json.dumps(pools.obj_to_primitive()), "ratios": ratios}
    host, specs, verdicts = numa_hardware.ComputeHost(topology, pools), [], []
    for _ in range(GUESTS_PER_HOST):
        guest = numa_hardware.generate_guest(rng)
        flavor = objects.Flavor(**guest["flavor"], extra_specs=guest["specs"])
        image = objects.ImageMeta.from_dict({"properties": guest["image"]})
        spec = objects.RequestSpec(
            project_id="",
            flavor=flavor,
            image=image,
            numa_topology=hardware.numa_get_constraints(flavor, image),
            pci_requests=numa_hardware.generate_pci_requests(rng),
            network_metadata=numa_hardware.generate_network_metadata(rng),
        )
        specs.append(spec.obj_to_primitive())
        limits = objects.NUMATopologyLimits(**ratios, network_metadata=spec.network_metadata)
        verdicts.append(host.claim_hardware(spec.numa_topology, spec.pci_requests, limits))
    return case | {"specs": specs}, verdicts


@pytest.mark.skipif(peer.get_nova_release() == 29, reason="it lets a pinned guest overcommit small pages")
def test_verdicts_match_nova_compute(capsys):
    objects = peer.import_nova_objects()
    cases, expected = zip(*(generate_case(objects, seed) for seed in SEEDS), strict=True)
    output = subprocess.check_output(
        [STEELYARD_PYTHON, "-m", "tests.nova_integration.fit_cases"],
        input="\n".join(map(json.dumps, cases)),
        text=True,
    )
    actual = json.loads(output)
    verdict_counts = Counter(verdict for verdicts in expected for verdict in verdicts)
    with capsys.disabled():
        print(f"\nnova-compute accepts {verdict_counts[True]} of {verdict_counts.total()} guests")
    assert min(verdict_counts.values()) > verdict_counts.total() / 5
    assert {
        seed: pair for seed, *pair in zip(SEEDS, expected, actual, strict=True) if pair[0] != pair[1]
    } == {}
