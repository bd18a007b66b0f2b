"""The nests of loops that a kernel can have, as lines of C.

Loop `d` has the length `n{d}` and the counter `i{d}`. The innermost, a row, counts with `j`. A row
of vectors ends with one that overlaps the one before, so that it neither needs a second copy of its
body nor reads past the end. `fresh` marks the lanes that were not yet done.
"""

from typing import NamedTuple

from pyro_amp.jit.backends.c.stages import Stage


class Row(NamedTuple):
    """The work for a row, or for each piece of one. `after` takes sums out of their registers."""

    before: list[str]
    stages: list[Stage]
    after: list[str]


def _outer(count: int) -> list[str]:
    return [f"for (i64 i{loop} = 0; i{loop} < n{loop}; i{loop}++)" for loop in range(count)]


def by_element(depth: int, row: Row) -> list[str]:
    inner = [f"for (; j < n{depth - 1}; j++) {{", *row.stages[0].statements, "}"]
    return [*_outer(depth - 1), "{ i64 j = 0;", *row.before, *inner, *row.after, "}"]


def by_vector(depth: int, row: Row) -> list[str]:
    length = f"n{depth - 1}"
    end = f"min_i({length}, done + BLOCK * LANES)" if row.after else length
    return [
        *_outer(depth - 1),
        f"for (i64 done = 0, j = 0; done < {length};) {{",
        *row.before,
        f"for (const i64 end = {end}; done < end; done += LANES) {{",
        f"j = min_i(done, {length} - LANES); const mask fresh = lanes_from(done - j);",
        *row.stages[0].statements,
        "}",
        *row.after,
        "}",
    ]


def _each_strip(length: str, body: list[str]) -> list[str]:
    """A strip is `count` vectors. The one that overlaps is a strip by itself."""
    return [
        f"for (i64 done = 0, j = 0, count; done < {length}; done += count * LANES) {{",
        f"const i64 first = min_i(done, {length} - LANES);",
        "const mask fresh = lanes_from(done - first);",
        f"count = min_i(STRIP, ({length} - first) / LANES);",
        *body,
        "}",
    ]


def _each_vector(statements: list[str]) -> list[str]:
    return ["for (i64 k = 0, j = first; k < count; k++, j += LANES) {", *statements, "}"]


def _through_stages(row: Row) -> list[str]:
    lines = [line for stage in row.stages for line in _each_vector(stage.statements) + stage.calls]
    return [*row.before, *lines, *row.after]


def in_strips(depth: int, row: Row) -> list[str]:
    """Each strip of a row goes through all stages while it is in the nearest cache."""
    return [*_outer(depth - 1), *_each_strip(f"n{depth - 1}", _through_stages(row))]


def in_panels(depth: int, row: Row, before_rows: list[str], after_rows: list[str]) -> list[str]:
    """A panel of rows goes through one strip before the next, so sums of columns stay in cache."""
    i, rows = f"i{depth - 2}", f"n{depth - 2}"
    panel = [
        *before_rows,
        f"for (i64 {i} = top; {i} < min_i(top + PANEL, {rows}); {i}++) {{",
        f"const int is_top = {i} == top;",
        *_through_stages(row),
        "}",
        *_each_vector(after_rows),
    ]
    panels = f"for (i64 top = 0; top < {rows}; top += PANEL)"
    return [*_outer(depth - 2), panels, *_each_strip(f"n{depth - 1}", panel)]
