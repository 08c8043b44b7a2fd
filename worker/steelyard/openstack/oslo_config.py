"""Parses nova.conf as oslo.config does. It contains passwords, so no error or repr shows a value."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from steelyard.formats.text import prefix_errors, read_text
from steelyard.messages.errors import InvalidRequest

_MAX_VALUE_LENGTH = 65_536
_MAX_REFERENCE_DEPTH = 20
_REFERENCE_PATTERN = re.compile(r"[$\\]\$|\$([_a-z][._a-z0-9]*)|\$\{([_a-z][._a-z0-9]*)\}", re.IGNORECASE)
_VARIABLE_PATTERN = re.compile(r"OS_([A-Z0-9_]+?)__([A-Z0-9_]+)")
_BOOLEAN_VALUES = dict.fromkeys(("true", "1", "on", "yes"), True) | dict.fromkeys(
    ("false", "0", "off", "no"), False
)


class _Setting(NamedTuple):
    location: str
    lines: list[str]


class NovaConf:
    """The options of one or more files. Later files take precedence."""

    def __init__(self) -> None:
        self._sections: dict[str, dict[str, list[_Setting]]] = {}
        # The files and environment variables that were read, in order.
        self.sources: list[str] = []
        self._expansion_cache: dict[tuple[str, str], str] = {}

    @classmethod
    def from_files(cls, *paths: Path | str) -> Self:
        conf = cls()
        for path in paths:
            with prefix_errors(path):
                conf.add_source(read_text(Path(path)), str(path))
        return conf

    def add_source(self, text: str, source: str) -> None:
        """Parse `text` as one more file. `source` names it in error messages."""
        self._expansion_cache.clear()
        self.sources.append(source)
        section: dict[str, list[_Setting]] | None = None
        value_lines: list[str] | None = None
        for line_number, line in enumerate(map(str.rstrip, text.split("\n")), 1):
            if line.startswith((" ", "\t")):
                if value_lines is None:
                    raise InvalidRequest(f"line {line_number} is indented, but continues no value")
                value_lines.append(line.lstrip())
                continue
            value_lines = None
            if not line or line[0] in "#;":
                continue
            if header := re.fullmatch(r"\[(.+)\]", line):
                section = self._sections.setdefault(_normalize_section_name(header[1]), {})
            elif (setting := re.fullmatch(r"([^\[=:][^=:]*)[=:](.*)", line)) is None:
                raise InvalidRequest(f"line {line_number} is not `key = value`, a [section] or a comment")
            elif section is None:
                raise InvalidRequest(f"line {line_number} comes before any [section]")
            else:
                value_lines = [_strip_quotes(setting[2].strip())]
                location = f"{source}: line {line_number}"
                section.setdefault(setting[1].strip(), []).append(_Setting(location, value_lines))

    def add_environment(self, environment: Mapping[str, str]) -> None:
        """Override options with the variables of `environment` that are named `OS_SECTION__OPTION`."""
        self._expansion_cache.clear()
        for name, value in sorted(environment.items()):
            if match := _VARIABLE_PATTERN.fullmatch(name):
                section = self._sections.setdefault(_normalize_section_name(match[1]), {})
                section[match[2].lower()] = [_Setting(f"${name}", [value])]
                self.sources.append(f"${name}")

    def copy_option(self, section: str, key: str, target_section: str, target_key: str) -> None:
        """Give `target_key` in `target_section` the values of `key` in `section`."""
        self._expansion_cache.clear()
        target = self._sections.setdefault(_normalize_section_name(target_section), {})
        target[target_key] = list(self._get_settings(section, key))

    def __repr__(self) -> str:
        return f"<NovaConf of {len(self._sections)} sections>"

    def list_keys(self, section: str) -> list[str]:
        return list(self._sections.get(_normalize_section_name(section), ()))

    def get_value(self, section: str, key: str, default: str | None = None) -> str | None:
        """Return the last value of `key`, or `default`."""
        return self._get_last_value(section, key, 0) if self._get_settings(section, key) else default

    def get_all_values(self, section: str, key: str) -> list[str]:
        """Return every value of a multi-valued `key`."""
        return [self._expand_references(section, setting, 0) for setting in self._get_settings(section, key)]

    def get_list(self, section: str, key: str, default: Sequence[str] = ()) -> list[str]:
        value = self.get_value(section, key)
        return list(default) if value is None else [item.strip() for item in value.split(",") if item.strip()]

    def get_bool(self, section: str, key: str, default: bool = False) -> bool:
        return bool(
            self._parse_value(
                section, key, default, lambda text: _BOOLEAN_VALUES[text.lower()], "true or false"
            )
        )

    def get_int(self, section: str, key: str, default: int | None = None) -> int | None:
        """Return an integer, `default` if `key` is absent, or None if its value is empty."""
        return self._parse_value(section, key, default, int, "a whole number")

    def get_float(self, section: str, key: str, default: float | None = None) -> float | None:
        """Return a finite number, `default` if `key` is absent, or None if its value is empty."""
        return self._parse_value(section, key, default, _parse_finite_float, "a number")

    def _parse_value[T](
        self, section: str, key: str, default: T, parse: Callable[[str], T], type_description: str
    ) -> T | None:
        value = self.get_value(section, key)
        if not value:
            return default if value is None else None
        try:
            return parse(value)
        except ValueError, KeyError:
            hint = "; a comment needs a line of its own" if re.search(r"\s[#;]", value) else ""
        raise InvalidRequest(
            f"{self._get_settings(section, key)[-1].location}: {key} must be {type_description}{hint}"
        )

    def _get_settings(self, section: str, key: str) -> list[_Setting]:
        return self._sections.get(_normalize_section_name(section), {}).get(key, [])

    def _get_last_value(self, section: str, key: str, depth: int) -> str:
        if (section, key) not in self._expansion_cache:
            self._expansion_cache[section, key] = self._expand_references(
                section, self._get_settings(section, key)[-1], depth
            )
        return self._expansion_cache[section, key]

    def _expand_references(self, section: str, setting: _Setting, depth: int) -> str:
        """Substitute `$key` and `${section.key}`. An undefined reference is left unchanged."""
        expanded_length = 0

        def resolve_reference(reference: re.Match[str]) -> str:
            nonlocal expanded_length
            name = reference[1] or reference[2]
            if name is None:
                return "$"
            named_section, _, key = name.rpartition(".")
            for candidate in [named_section] if named_section else [section, "DEFAULT"]:
                if self._get_settings(candidate, key):
                    if depth > _MAX_REFERENCE_DEPTH or expanded_length > _MAX_VALUE_LENGTH:
                        raise InvalidRequest(f"{setting.location}: its $ references loop or grow too long")
                    value = self._get_last_value(candidate, key, depth + 1)
                    expanded_length += len(value)
                    return value
            return reference[0]

        return _REFERENCE_PATTERN.sub(resolve_reference, "\n".join(setting.lines))


def _normalize_section_name(name: str) -> str:
    return name if name == "DEFAULT" else name.lower()


def _strip_quotes(value: str) -> str:
    return value[1:-1] if value and value[0] == value[-1] and value[0] in "\"'" else value


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number
