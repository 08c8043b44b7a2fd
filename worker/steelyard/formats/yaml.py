"""Converts between YAML and builtin types.

Numbers, booleans and null follow JSON's syntax, so `no`, `010` and `1:30` are strings.
Values are built from libyaml's events, which is faster than PyYAML's loaders and bounds depth and aliases.
"""

import re
from typing import Any, NamedTuple

import yaml

from steelyard.messages.errors import InvalidRequest

MAX_YAML_MIB = 64
MAX_DEPTH = 64
# The limit on alias expansion, in values. Every ten characters of a string count as one more value.
MAX_ALIASED_VALUES = 5_000_000

_NUMBER_PATTERN = re.compile(
    r"[-+]?(?:(?P<whole>0|[1-9][0-9]{0,29})|(?:0|[1-9][0-9]*)?\.[0-9]+)([eE][-+]?[0-9]{1,3})?\Z"
)
_KEYWORD_VALUES: dict[str, bool | None] = {"": None, "~": None} | {
    spell(word): value
    for word, value in (("true", True), ("false", False), ("null", None))
    for spell in (str.lower, str.title, str.upper)
}


def load_yaml(text: str) -> Any:
    if len(text) > MAX_YAML_MIB * 2**20:
        raise InvalidRequest(f"YAML may be at most {MAX_YAML_MIB} MiB; write a file this large as JSON")
    try:
        return _DocumentBuilder(text).build_document()
    except yaml.MarkedYAMLError as error:
        line_index = error.problem_mark.line if error.problem_mark else 0
        context_text = "".join(text.split("\n", line_index + 1)[max(line_index - 1, 0) : line_index + 1])
        hint = (
            "; use plain spaces, not tabs or no-break spaces" if re.search("[\t\u00a0]", context_text) else ""
        )
        if "```" in context_text:
            hint = "; remove the Markdown code fence"
        raise InvalidRequest(f"line {line_index + 1}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise InvalidRequest("not valid YAML: it contains control characters") from None


class _Anchor(NamedTuple):
    value: Any
    size: int
    height: int


class _DocumentBuilder:
    def __init__(self, text: str) -> None:
        self.next_event: Any = yaml.CSafeLoader(text).get_event
        self.anchors: dict[str, _Anchor] = {}
        self.size = self.aliased_size = self.max_depth = 0

    def build_document(self) -> Any:
        document = None
        while type(event := self.next_event()) is not yaml.StreamEndEvent:
            if isinstance(event, yaml.NodeEvent) and (value := self._read_node(event, 0)) is not None:
                if document is not None:
                    raise _build_error(event, "a second YAML document starts here; only one is allowed")
                document = value
        return document

    def _read_node(self, event: Any, depth: int) -> Any:
        if type(event) is yaml.AliasEvent:
            return self._resolve_alias(event, depth)
        if event.anchor is None:
            return self._build_value(event, depth)
        initial_size, previous_max_depth, self.max_depth = self.size, self.max_depth, depth
        value = self._build_value(event, depth)
        self.anchors[event.anchor] = _Anchor(value, self.size - initial_size, self.max_depth - depth)
        self.max_depth = max(previous_max_depth, self.max_depth)
        return value

    def _build_value(self, event: Any, depth: int) -> Any:
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise _build_error(event, "YAML tags are not supported; quote strings that start with !")
        if type(event) is yaml.ScalarEvent:
            self.size += 1 + len(event.value) // 10
            return _parse_plain_scalar(event.value) if event.implicit[0] else event.value
        self.size += 1
        self._track_depth(event, depth + 1)
        if type(event) is yaml.MappingStartEvent:
            return self._build_mapping(depth + 1)
        items = []
        while type(event := self.next_event()) is not yaml.SequenceEndEvent:
            items.append(self._read_node(event, depth + 1))
        return items

    def _build_mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merge_event = None
        while type(key_event := self.next_event()) is not yaml.MappingEndEvent:
            if type(key_event) is not yaml.ScalarEvent:
                raise _build_error(key_event, "a key must be a scalar")
            if key_event.value in mapping:
                raise _build_error(key_event, f"duplicate key {key_event.value[:80]!r}")
            if key_event.value == "<<" and key_event.implicit[0]:
                merge_event = key_event
            self.size += len(key_event.value) // 10
            mapping[key_event.value] = self._read_node(self.next_event(), depth)
        return mapping if merge_event is None else _apply_merge_key(mapping, merge_event)

    def _resolve_alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self.anchors:
            raise _build_error(event, f"*{event.anchor[:80]} refers to an undefined or enclosing anchor")
        value, size, height = self.anchors[event.anchor]
        self._track_depth(event, depth + height)
        self.size += size
        self.aliased_size += size
        if self.aliased_size > MAX_ALIASED_VALUES:
            raise _build_error(event, f"aliases expand to more than {MAX_ALIASED_VALUES:,} values")
        return value

    def _track_depth(self, event: Any, depth: int) -> None:
        if depth > self.max_depth:
            self.max_depth = depth
            if depth > MAX_DEPTH:
                raise _build_error(event, f"nested more than {MAX_DEPTH} levels deep")


def _parse_plain_scalar(text: str) -> Any:
    if match := _NUMBER_PATTERN.match(text):
        return int(text) if match["whole"] == text.lstrip("+-") else float(text)
    return _KEYWORD_VALUES.get(text, text)


def _apply_merge_key(mapping: dict[str, Any], merge_event: Any) -> dict[str, Any]:
    bases = mapping.pop("<<")
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, dict):
            raise _build_error(merge_event, "<< requires a mapping or a list of mappings")
        for key, value in base.items():
            mapping.setdefault(key, value)
    return mapping


def _build_error(event: Any, message: str) -> InvalidRequest:
    return InvalidRequest(f"line {event.start_mark.line + 1}: {message}")


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# Also quote strings such as `1e3`, which PyYAML resolves as a string and this module as a number.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", _NUMBER_PATTERN, list("+-.0123456789"))


def encode_yaml(value: Any) -> str:
    def dump_text(allow_unicode: bool) -> str:
        return yaml.dump(
            value,
            Dumper=_Dumper,
            sort_keys=False,
            default_flow_style=None,
            width=110,
            allow_unicode=allow_unicode,
        )

    text = dump_text(allow_unicode=True)
    # libyaml leaves some control characters unescaped, such as bidirectional overrides.
    return text if text.replace("\n", "").isprintable() else dump_text(allow_unicode=False)
