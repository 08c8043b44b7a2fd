from steelyard.messages import limits
from tests.engine.fleets import InMemoryFleet, build_host


def test_hosts_beyond_the_limit_are_ranked_without_devices(monkeypatch):
    monkeypatch.setattr(limits, "EXPLAINED_HOSTS", 2)
    fleet = InMemoryFleet(*(build_host(name, 8, devices=[{"id": "gpu", "memory_mb": 10}]) for name in "abc"))
    result = fleet.call_method("explain", instances=["vm"], resources={}, devices=[{"memory_mb": 1}])
    assert [len(host["devices"]) for host in result["ranked"]] == [1, 1, 0]
