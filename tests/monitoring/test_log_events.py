import re
from pathlib import Path

from tests.released_names import collect_log_events

ROOT = Path(__file__).parents[2]


def test_manual_lists_exactly_the_logged_events():
    section = (ROOT / "docs" / "monitoring.md").read_text().partition("## Log events")[2]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    documented_events = set(re.findall(r"`(.*?)`", " ".join(first_cells)))
    assert documented_events == {*collect_log_events(ROOT), "OPERATION failed", "OPERATION works again"}
