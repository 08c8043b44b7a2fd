"""`reservation`, `quota` and the admission options, on a fleet file."""


def test_reservation_is_saved_used_and_deleted(offline_cli):
    offline_cli(
        "reservation",
        "create",
        "r",
        "--flavor",
        "m1.large",
        "--count",
        "2",
        "--project",
        "p",
        "--zone",
        "az2",
        "--expires-in",
        "2h",
    )
    [reservation] = offline_cli.run_json("reservation", "list")["reservations"]
    assert (reservation["hosts"], reservation["project"]) == ({"cmp-02": 2}, "p")
    count = offline_cli.run_json("capacity", "--flavor", "m1.large", "--project", "p", "--reservation", "r")[
        "count"
    ]
    assert count == 2
    assert offline_cli("reservation", "delete", "r").stdout == "Deleted r.\n"
    assert offline_cli("reservation", "delete", "r").stdout.startswith("Nothing changed")


def test_repeated_reservation_is_reported_as_unchanged(offline_cli):
    outputs = [offline_cli("reservation", "create", "r", "--vcpu", 1).stdout for _ in range(2)]
    assert ["Nothing changed" in output for output in outputs] == [False, True]


def test_quota_limits_merge_and_are_removed(offline_cli):
    offline_cli("quota", "set", "p", "VCPU=4")
    assert "~ quotas.p.limits" in offline_cli("quota", "set", "p", "instances=9").stdout
    [quota] = offline_cli.run_json("quota", "list")["quotas"]
    assert {key: usage["capacity"] for key, usage in quota["usage"].items()} == {"VCPU": 4, "instances": 9}
    assert "VCPU" in offline_cli("place", "vm", "--vcpu", "5", "--project", "p", status=8).stderr
    offline_cli("quota", "remove", "p", "VCPU")
    offline_cli("place", "vm", "--vcpu", "5", "--project", "p")
    offline_cli("quota", "remove", "p")
    assert offline_cli.run_json("quota", "list") == {"quotas": []}
