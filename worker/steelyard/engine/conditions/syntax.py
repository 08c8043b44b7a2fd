"""The grammar of conditions, with C's precedence."""

from functools import cache

# Importing lark is slow, and most fleets have no condition.
lazy from lark import Lark, ParseTree, UnexpectedCharacters, UnexpectedToken

_GRAMMAR = r"""
?either: both (OR both)*
?both: equality (AND equality)*
?equality: order | equality EQUALITY order -> comparison
?order: sum | order (ORDER | IN) sum -> comparison
?sum: product ((PLUS | MINUS) product)*
?product: unary (SCALE unary)*
?unary: atom | (NOT | MINUS) unary
?atom: NUMBER -> number
     | STRING -> string
     | (TRUE | FALSE) -> truth
     | PATH (OPEN STRING "]")? -> field
     | OPEN (either ("," either)* ","?)? "]" -> list
     | "(" either ")"

OR: "||"
AND: "&&"
NOT: "!"
EQUALITY: "==" | "!="
ORDER: "<=" | ">=" | "<" | ">"
IN: "in"
PLUS: "+"
MINUS: "-"
SCALE: "*" | "/"
OPEN: "["
TRUE: "true"
FALSE: "false"
PATH: /[^\W\d]\w*(\.\w+)*/
NUMBER: /([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?/
STRING: /'([^'\\]|\\['"\\])*'/ | /"([^"\\]|\\['"\\])*"/
%ignore /\s+/
"""

_UNTERMINATED_STRING_HINT = (
    "the string is not closed, or has a backslash before something other than a quote or a backslash"
)
_HINTS = {
    "=": "write == to compare",
    "&": "write &&",
    "|": "write ||",
    "and": "write &&",
    "or": "write ||",
    "not": "write !(...)",
    "(": "there are no functions",
    "'": _UNTERMINATED_STRING_HINT,
    '"': _UNTERMINATED_STRING_HINT,
}


class ConditionSyntaxError(Exception):
    """A syntax or type error at character `offset` of a condition."""

    def __init__(self, offset: int, message: str) -> None:
        super().__init__(message)
        self.offset = offset


@cache
def _get_parser() -> Lark:
    return Lark(_GRAMMAR, start="either", parser="lalr", lexer="basic")


def parse_tree(text: str) -> ParseTree:
    try:
        return _get_parser().parse(text)
    except UnexpectedCharacters as error:
        offset, unexpected_text = error.pos_in_stream, error.char
    except UnexpectedToken as error:
        if error.token.type == "$END":
            raise ConditionSyntaxError(len(text), "the condition ends too early") from None
        offset, unexpected_text = error.token.start_pos, str(error.token)
    hint = _HINTS.get(unexpected_text.lower())
    raise ConditionSyntaxError(
        offset or 0, f"unexpected {unexpected_text[:40]!r}" + (f": {hint}" if hint else "")
    )
