"""What each line of a function looks up, read from its bytecode.

A chain is a variable followed by attributes and simple subscripts, as in `self.rates[epoch]`.
Bytecode that this does not know ends the chain, which only makes the guards more cautious.
"""

import dis
from collections import defaultdict
from enum import Enum, auto
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

ANY_NAME = "*"  # Among loose names: the line may read attributes that it does not spell out.
_SILENT = {"CACHE", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"}
_KINDS = {
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME"], "global"),
    **dict.fromkeys(["LOAD_ATTR", "LOAD_METHOD"], "attribute"),
    **dict.fromkeys(["LOAD_CONST", "LOAD_SMALL_INT"], "constant"),
    **dict.fromkeys(["STORE_ATTR", "DELETE_ATTR"], "set attribute"),
    **dict.fromkeys(["STORE_GLOBAL", "DELETE_GLOBAL"], "set global"),
    **dict.fromkeys(["IMPORT_FROM", "LOAD_SUPER_ATTR"], "other name"),
    "BINARY_SUBSCR": "subscript",
    "CALL": "call",
    "IMPORT_NAME": "import",
    "LOAD_DEREF": "local",
    "MATCH_CLASS": "match",
    "STORE_DEREF": "set shared",
    "STORE_FAST": "set local",
}


class Use(Enum):
    """What becomes of the value at the end of a chain."""

    ANY = auto()  # It goes where we cannot follow, so all of it may be read.
    LENGTH = auto()
    IDENTITY = auto()  # It is compared with None, or put in a local, whose own chains tell.
    OVERWRITTEN = auto()


class Token(NamedTuple):
    kind: str
    value: Any = None
    line: int | None = None

    @property
    def place(self) -> tuple:
        return self.line, self.value


class Chain(NamedTuple):
    base: Token  # A global or a local.
    steps: list[Token]  # Attributes, and constants or locals that are subscripts.
    use: Use


class Line(NamedTuple):
    chains: list[Chain]
    loose_names: set[str]  # Attributes of values that no chain gives, as in `f().scale`.
    imports: set[str]


def _tokens(code: CodeType) -> list[Token]:
    tokens, line = [], None
    for op in dis.get_instructions(code):
        line = (op.positions and op.positions.lineno) or line
        if op.is_jump_target:  # What is on the stack may have come from elsewhere.
            tokens.append(Token("jump target", None, line))
        if op.opname.endswith("_NONE"):
            tokens.append(Token("is none", None, line))
        elif op.opname.startswith(("LOAD_FAST", "STORE_FAST_")):  # Python 3.13 fuses pairs.
            names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
            verbs = [word for word in op.opname.split("_") if word in ("LOAD", "STORE")]
            kinds = ["local" if verb == "LOAD" else "set local" for verb in verbs]
            tokens += [Token(kind, name, line) for kind, name in zip(kinds, names)]
        elif op.opname not in _SILENT:
            is_subscript = op.opname == "BINARY_OP" and op.argrepr == "[]"
            kind = "subscript" if is_subscript else _KINDS.get(op.opname, "other")
            tokens.append(Token(kind, op.argval, line))
    return [*tokens, Token("end"), Token("end")]


def _chain_at(tokens: list[Token], start: int, unsettled: set) -> tuple[Chain, int]:
    """The chain and where it ends. `unsettled` locals change within their line."""
    base, steps, at = tokens[start], [], start + 1
    while base.place not in unsettled:
        step = tokens[at]
        is_key = step.kind == "constant" or (
            step.kind == "local" and step.line == base.line and step.place not in unsettled
        )
        if step.kind != "attribute" and not (is_key and tokens[at + 1].kind == "subscript"):
            break
        steps.append(step)
        at += 1 if step.kind == "attribute" else 2
    else:
        return Chain(base, [], Use.ANY), at
    last = tokens[at]
    if last.kind == "set attribute":
        return Chain(base, [*steps, last._replace(kind="attribute")], Use.OVERWRITTEN), at + 1
    if last[:2] == ("call", 1) and tokens[start - 1][:2] == ("global", "len"):
        return Chain(base, steps, Use.LENGTH), at
    is_named = last.kind == "set local" and last.place not in unsettled
    return Chain(base, steps, Use.IDENTITY if is_named or last.kind == "is none" else Use.ANY), at


@lru_cache(maxsize=4096)
def lines_of(code: CodeType, file: str) -> dict[int | None, Line]:
    """By line number. Equal code objects may come from different files, hence `file`."""
    tokens = _tokens(code)
    stored = {t.place for t in tokens if t.kind in ("set local", "set shared")}
    unsettled = stored & {t.place for t in tokens if t.kind == "local"}
    lines: dict[int | None, Line] = defaultdict(lambda: Line([], set(), set()))
    at = 0
    while at < len(tokens):
        token, line = tokens[at], lines[tokens[at].line]
        if token.kind in ("global", "local"):
            chain, at = _chain_at(tokens, at, unsettled)
            line.chains.append(chain)
            continue
        if token.kind == "set global":
            line.chains.append(Chain(token._replace(kind="global"), [], Use.OVERWRITTEN))
        elif token.kind in ("attribute", "set attribute", "other name"):
            line.loose_names.add(token.value)
        elif token.kind == "match":
            line.loose_names.add(ANY_NAME)
        elif token.kind == "import":
            line.imports.add(token.value)
        at += 1
    return dict(lines)
