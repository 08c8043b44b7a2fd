import steelyard
from steelyard.monitoring import flavor_counts


async def test_refreshes_take_turns_when_the_budget_covers_one_flavor(monkeypatch):
    monkeypatch.setattr(flavor_counts, "_CPU_BUDGET_S", 0)
    flavors = [{"name": f"c{vcpus}", "resources": {"VCPU": vcpus}} for vcpus in (1, 4)]
    counter = flavor_counts.FlavorCounter()
    async with steelyard.embedded() as client:
        engine = client.service.engine
        await client.set_config(config={"flavors": flavors})
        await client.report_host(name="h", inventory={"VCPU": {"total": 8}})
        assert [counter.refresh_counts(engine) for _ in range(2)] == [{"c1": 8}, {"c1": 8, "c4": 2}]
        await client.select_destinations(instances=["vm"], resources={"VCPU": 5})
        assert [counter.refresh_counts(engine) for _ in range(2)] == [{"c1": 3, "c4": 2}, {"c1": 3, "c4": 0}]
        await client.set_config(config={"flavors": flavors[1:]})
        assert counter.refresh_counts(engine) == {"c4": 0}
