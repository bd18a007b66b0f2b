"""What each instruction of a function looks up, read from its bytecode.

A chain is a variable followed by attributes and simple subscripts, as in `self.rates[epoch]`,
`table.get("rate")` or `getattr(config, name)`. Other bytecode ends the chain, which only makes the
guards more cautious.
"""

import dis
from collections import defaultdict
from enum import Enum, auto
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_SILENT = {"CACHE", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"}
_KINDS = {
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME"], "global"),
    **dict.fromkeys(["LOAD_ATTR", "LOAD_METHOD"], "attribute"),
    **dict.fromkeys(["LOAD_CONST", "LOAD_SMALL_INT"], "constant"),
    **dict.fromkeys(["STORE_ATTR", "DELETE_ATTR"], "set attribute"),
    **dict.fromkeys(["STORE_GLOBAL", "DELETE_GLOBAL"], "set global"),
    **dict.fromkeys(["IMPORT_FROM", "LOAD_SUPER_ATTR"], "other name"),
    **dict.fromkeys(["DELETE_FAST", "LOAD_CLOSURE", "MAKE_CELL", "STORE_NAME"], "other"),
    "BINARY_SUBSCR": "subscript",
    "CALL": "call",
    "IMPORT_NAME": "import",
    "LOAD_DEREF": "local",
    "MATCH_CLASS": "match",
    "STORE_DEREF": "set shared",
    "STORE_FAST": "set local",
}
_TAKES_A_NAME = {*dis.hasname, *dis.haslocal, *dis.hasfree}


class Use(Enum):
    """What becomes of the value at the end of a chain."""

    ANY = auto()  # It goes where we cannot follow, so all of it may be read.
    LENGTH = auto()
    IDENTITY = auto()  # It is compared with None, or put in a local, whose own chains tell.
    OVERWRITTEN = auto()


class Token(NamedTuple):
    """An instruction, or half of a fused pair."""

    kind: str
    value: Any = None
    offsets: tuple[int, ...] = ()  # At which a tracer may be told of it.


class Step(NamedTuple):
    """One look-up in a chain."""

    kind: str  # "attribute", "item", or "get" and "getattr", which may fall back on a default.
    key: Token  # A constant or a local.


class Chain(NamedTuple):
    base: Token  # A global, a local, or an import; or an instruction that needs special care.
    steps: list[Step]
    use: Use


class Reads(NamedTuple):
    """All that a piece of code looks up."""

    chains: dict[int, list[Chain]]  # By the offset at which they start.
    loose_names: frozenset[str]  # Attributes of values that no chain gives, as in `f().scale`.


def _tokens(code: CodeType) -> list[Token]:
    tokens, offsets = [], tuple[int, ...]()
    for op in dis.get_instructions(code):
        offsets = (*offsets, op.offset)
        if op.is_jump_target:  # What is on the stack may have come from elsewhere.
            tokens.append(Token("jump target"))
        if op.opname.endswith("_NONE"):
            tokens.append(Token("is none"))
        elif op.opname.startswith(("LOAD_FAST", "STORE_FAST_")):  # Python 3.13 fuses pairs.
            names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
            verbs = [word for word in op.opname.split("_") if word in ("LOAD", "STORE")]
            kinds = ["local" if verb == "LOAD" else "set local" for verb in verbs]
            if kinds == ["set local", "local"] and names[0] == names[1]:
                kinds = ["other"]  # The tracer is called before the variable has its value.
            tokens += [Token(kind, name, offsets) for kind, name in zip(kinds, names)]
        elif op.opname == "BINARY_OP" and op.argrepr == "[]":
            tokens.append(Token("subscript"))
        elif op.opname in _KINDS:
            tokens.append(Token(_KINDS[op.opname], op.argval, offsets))
        elif op.opname not in _SILENT:
            tokens.append(Token("unknown" if op.opcode in _TAKES_A_NAME else "other", op.opname))
            tokens[-1] = tokens[-1]._replace(offsets=offsets)
        if op.opname != "EXTENDED_ARG":
            offsets = ()
    return [*tokens, *[Token("end")] * 5]


def _simple_call(tokens: list[Token], at: int, earlier_arguments: int = 0) -> int | None:
    """Where a call ends whose last arguments start at `at`: a key, and perhaps a constant."""
    if tokens[at].kind not in ("constant", "local"):
        return None
    count = 1 + (tokens[at + 1].kind == "constant")
    is_call = tokens[at + count][:2] == ("call", earlier_arguments + count)
    return at + count + 1 if is_call else None


def _steps_at(tokens: list[Token], at: int) -> tuple[list[Step], int]:
    """The look-ups that follow one another from here, and where they end."""
    steps = []
    while True:
        token = tokens[at]
        if token[:2] == ("attribute", "get") and (end := _simple_call(tokens, at + 1)):
            steps.append(Step("get", tokens[at + 1]))
            at = end
        elif token.kind == "attribute":
            steps.append(Step("attribute", Token("constant", token.value)))
            at += 1
        elif token.kind in ("constant", "local") and tokens[at + 1].kind == "subscript":
            steps.append(Step("item", token))
            at += 2
        else:
            return steps, at


def _chain_at(tokens: list[Token], start: int) -> tuple[Chain, int]:
    """The chain that starts here, and where it ends."""
    base = tokens[start]
    if base.kind == "global" and base.value in ("getattr", "hasattr"):
        steps, at = _steps_at(tokens, start + 2)
        holder = tokens[start + 1]
        if holder.kind in ("global", "local") and (end := _simple_call(tokens, at, 1)):
            use = Use.ANY if base.value == "getattr" else Use.IDENTITY
            return Chain(holder, [*steps, Step("getattr", tokens[at])], use), end
    steps, at = _steps_at(tokens, start + 1)
    last = tokens[at]
    if last.kind == "set attribute":
        target = Step("attribute", Token("constant", last.value))
        return Chain(base, [*steps, target], Use.OVERWRITTEN), at + 1
    if last[:2] == ("call", 1) and tokens[start - 1][:2] == ("global", "len"):
        return Chain(base, steps, Use.LENGTH), at
    return Chain(
        base, steps, Use.IDENTITY if last.kind in ("set local", "is none") else Use.ANY
    ), at


@lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> Reads:
    tokens, loose_names, at = _tokens(code), set(), 0
    chains: dict[int, list[Chain]] = defaultdict(list)
    while at < len(tokens):
        token, chain, end = tokens[at], None, at + 1
        if token.kind in ("global", "local"):
            chain, end = _chain_at(tokens, at)
        elif token.kind == "set global":
            chain = Chain(token._replace(kind="global"), [], Use.OVERWRITTEN)
        elif token.kind == "import":  # Its level, for a relative one, was loaded two before.
            chain = Chain(
                token._replace(value="." * tokens[at - 2].value + token.value), [], Use.ANY
            )
        elif token.kind in ("match", "unknown", "set shared"):
            chain = Chain(token, [], Use.ANY)
        elif token.kind in ("attribute", "set attribute", "other name"):
            loose_names.add(token.value)
        for offset in token.offsets if chain else ():
            chains[offset].append(chain)  # type: ignore[arg-type]
        at = end
    return Reads(dict(chains), frozenset(loose_names))
