"""The filters of list_claims, which skip most records without decoding them."""

import pytest

from tests.engine.fleets import InMemoryFleet, build_host

NAMES = ["shop", "sho", 'quote"d', "back\\slash", "é\n"]


@pytest.fixture(scope="module")
def fleet():
    listing = [
        {"id": f"{project}/{group}", "resources": {"VCPU": 1}, "project": project, "group": group}
        for project in NAMES
        for group in [*NAMES, None]
    ]
    fleet = InMemoryFleet(build_host("a", 99, instances=listing), build_host("b", 99), build_host("c", 99))
    fleet.place_instances("claimed", resources={"VCPU": 1}, project="shop", force_hosts=["b"])
    fleet.place_instances("sho/None", move=True, project="shop", force_hosts=["c"])
    return fleet


@pytest.mark.parametrize("unlisted", [False, True])
@pytest.mark.parametrize("group", [None, *NAMES])
@pytest.mark.parametrize("project", [None, *NAMES])
def test_filters_equal_filtering_the_whole_list(fleet, project, group, unlisted):
    expected = [
        claim
        for claim in fleet.call_method("list_claims")["claims"]
        if project in (None, claim["project"])
        and group in (None, claim["group"])
        and (claim["claimed_at"] or not unlisted)
    ]
    assert expected or unlisted
    page = fleet.call_method("list_claims", project=project, group=group, unlisted=unlisted)
    assert page["claims"] == expected
