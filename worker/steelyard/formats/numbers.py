"""Parses numbers in any locale's format, and rejects ambiguous ones."""

import re
from decimal import Decimal
from functools import lru_cache

# East Asian input methods produce the full-width forms of ASCII characters.
FULLWIDTH_TABLE = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_DIGIT_GROUPS_TEMPLATE = r"[0-9]+|[1-9][0-9]{0,2}(?:%s[0-9]{3})+"
_DECIMAL_POINT_PATTERN = re.compile(
    r"\+?(%s)?(?:\.([0-9]*))?([eE][-+]?[0-9]{1,2})?" % (_DIGIT_GROUPS_TEMPLATE % r"[,\s'\u2019]")
)
_DECIMAL_COMMA_PATTERN = re.compile(
    r"\+?(%s)?(?:,([0-9]*))?([eE][-+]?[0-9]{1,2})?" % (_DIGIT_GROUPS_TEMPLATE % r"[.\s'\u2019]")
)


@lru_cache(maxsize=2**12)  # Most numbers of a long list repeat.
def parse_number(
    text: str, *, integer_only: bool = False, comma_is_thousands_separator: bool = False
) -> Decimal:
    """Parse `text`, such as `1,024`, `1.024,5` or `1 024`, or raise ValueError.

    `1,024` is ambiguous unless `integer_only` or `comma_is_thousands_separator` is set.
    """
    text = text.translate(FULLWIDTH_TABLE)
    candidates = [
        Decimal(f"{re.sub(r'[^0-9]', '', match[1] or '0')}.{match[2] or 0}{match[3] or ''}")
        for pattern in (_DECIMAL_POINT_PATTERN, _DECIMAL_COMMA_PATTERN)
        if len(text) <= 30 and (match := pattern.fullmatch(text)) and (match[1] or match[2])
        # A mantissa has no thousands separator.
        if not match[3] or (match[1] or "0").isdecimal()
    ]
    candidates = [number for number in candidates if not integer_only or number == int(number)]
    if not candidates:
        raise ValueError(f"is not a non-negative {'integer' if integer_only else 'number'}")
    if len(set(candidates)) > 1 and not (comma_is_thousands_separator and "," in text):
        raise ValueError(
            f"could be {min(candidates).normalize():f} or {max(candidates):.0f}; omit the thousands separator"
        )
    return candidates[0]
