"""Parses the dates and durations of workload files."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, date, datetime

from steelyard.formats.numbers import parse_number

SECONDS_BY_UNIT = {
    name: seconds
    for names, seconds in (
        ("ms millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3_600),
        ("d day days", 86_400),
        ("w week weeks", 604_800),
    )
    for name in names.split()
}
_DURATION_TERM_PATTERN = re.compile(r"([0-9][0-9.,]*)\s*([a-z]+)[\s,]*")
_CLOCK_DURATION_PATTERN = re.compile(
    r"(?:([0-9]{1,5})(?:-| days?,? ))?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])"
)
_DATE_TIME_PATTERN = re.compile(
    r"(?P<date>.+?)(?:(?:T|,?\s+)(?P<hour>[0-9]{1,2})(?P<minutes>:[0-9:.,]+)\s*(?P<meridiem>[AP]M)?)?"
    r"\s*(?:UTC|GMT|Z|(?(hour)(?P<offset>[-+][0-9:]{2,5})|))?"
)
# These apply after each separator in a date has been replaced with a space.
_DATE_FORMATS = [
    "%Y %m %d",
    *(
        f"{day_and_month} {year}"
        for day_and_month in ("%d %m", "%m %d", "%d %b", "%d %B", "%b %d", "%B %d")
        for year in ("%Y", "%y")
    ),
]
_DATE_PREFIX_PATTERN = re.compile(
    r"[0-9a-z]{1,9}[-/. ]+[0-9a-z]{1,9}[-/., ]+[0-9]{2}|[0-9]{4}[-/.][0-9]+[-/.]", re.IGNORECASE
)
_COMPACT_DATE_PATTERN = re.compile(
    r"(?:199|20[0-9])[0-9](?:0[1-9]|1[0-2])[0-3][0-9](?:T?(?:[0-9]{2}){1,3}Z?)?"
)


def parse_duration(text: str, default_unit: str = "s") -> float:
    """Return the seconds in `text`, such as `90m`, `1h 30m`, `2 days` or `01:30:00`, or raise ValueError."""
    text = text.lower()
    if clock := _CLOCK_DURATION_PATTERN.fullmatch(text):
        days, hours, minutes, seconds = map(int, clock.groups("0"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    terms = _DURATION_TERM_PATTERN.findall(text) if len(text) <= 60 else []
    if (
        not terms
        or _DURATION_TERM_PATTERN.sub("", text)
        or any(unit not in SECONDS_BY_UNIT for _, unit in terms)
    ):
        terms = [(text, default_unit)]
    return sum(float(parse_number(number)) * SECONDS_BY_UNIT[unit] for number, unit in terms)


class DateParser:
    """Parses the dates among `texts`. Together they determine the order of day and month."""

    def __init__(self, texts: Collection[str]) -> None:
        # A number such as 20260301 is a date only if every other number is one too.
        self._has_compact_dates = all(map(_COMPACT_DATE_PATTERN.fullmatch, texts))
        date_texts = {match["date"] for match in map(self._match_date, texts) if match}
        self._candidates = {text: _parse_date_candidates(text) for text in date_texts}
        format_sets = [set(dates) for dates in self._candidates.values() if len(dates) == 1]
        self._observed_formats = set[str]().union(*format_sets)

    def parse_timestamp(self, text: str) -> float | None:
        """Return the Unix time of `text`, or None if it is not a date. Without an offset it is in UTC.

        Raises ValueError for a date that is invalid or ambiguous.
        """
        if self._has_compact_dates:
            iso_text = f"{text[:8]}T{text[8:].removeprefix('T') or '00'}"
        elif match := self._match_date(text):
            hour = int(match["hour"] or 0)
            if match["meridiem"]:
                hour = hour % 12 + 12 * (match["meridiem"] == "PM")
            iso_text = (
                f"{self._select_date(match['date'])}T{hour:02}{match['minutes'] or ''}{match['offset'] or ''}"
            )
        else:
            return None
        try:
            moment = datetime.fromisoformat(iso_text)
        except ValueError:
            raise ValueError("is not a date") from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def _select_date(self, text: str) -> date:
        candidates = self._candidates[text]
        dates = set(candidates.values())
        if len(dates) > 1:
            dates = {candidates[name] for name in self._observed_formats & candidates.keys()} or dates
        if len(dates) > 1:
            raise ValueError(f"could be {min(dates)} or {max(dates)}")
        if not dates:
            raise ValueError("is not a date")
        return dates.pop()

    @staticmethod
    def _match_date(text: str) -> re.Match[str] | None:
        is_date = len(text) <= 60 and _DATE_PREFIX_PATTERN.match(text) and not _is_duration(text)
        return _DATE_TIME_PATTERN.fullmatch(text.upper()) if is_date else None


def _is_duration(text: str) -> bool:
    if text[4:5] == "-":  # A fast path for ISO dates.
        return False
    try:
        parse_duration(text)
    except ValueError:
        return False
    return True


def _parse_date_candidates(text: str) -> dict[str, date]:
    """Map each format that matches `text` to the date that it gives. Dots imply that the day comes first."""
    candidates = {}
    for date_format in _DATE_FORMATS:
        if not ("." in text and date_format.startswith("%m")):
            with suppress(ValueError):
                candidates[date_format] = date.strptime(re.sub(r"[-/.,\s]+", " ", text), date_format)
    return candidates
