"""format_1.json holds the records and counters of a small fleet, as the release with format 1 wrote them."""

import json
from pathlib import Path

from steelyard.engine.api import Engine, migrate_records
from steelyard.messages.placing import Explain

FORMAT_1 = json.loads(Path(__file__).with_name("format_1.json").read_text())


def test_format_1_keeps_its_counters_and_gains_policies_and_claimed_projects():
    records = migrate_records(FORMAT_1["records"], 1)
    engine = Engine.from_records(records, 1_700_000_000.0)
    assert engine.fleet.counters == FORMAT_1["counters"]
    ranked = engine.execute("explain", Explain(instances=("adopted",), move=True)).ranked
    assert [ranked_host.host for ranked_host in ranked] == ["c"]
    assert [engine.view.get_instance(name).claimed_project for name in ("renamed", "member")] == ["p", None]
    assert migrate_records(records, 1) == records
