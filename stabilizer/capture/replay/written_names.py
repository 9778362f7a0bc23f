"""Telling from bytecode through which names some code may change a container or an object.

Data that is too large to save must not be changed by a replay, and not every change alters a length. The
answer errs towards yes: after ``row = rows[i]``, or any other line that names both, a write to ``row`` counts
as one to ``rows``.
"""

import dis
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

# Methods that change the container, iterator or random number generator on which they are called.
_CHANGING_METHODS = frozenset({
    "append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault", "subtract",
    "pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "rotate", "move_to_end",
    "__setitem__", "__delitem__", "__next__", "get_nowait", "random", "randint", "randrange", "integers",
})  # fmt: skip
# Functions that change an argument.
_CHANGING_FUNCTIONS = frozenset({
    "next", "setattr", "setitem", "shuffle", "insort", "heappush", "heappop", "heappushpop", "heapreplace",
})  # fmt: skip
_WRITING_OPERATIONS = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_ATTR")


class _Summary(NamedTuple):
    """What one function does with names. Each local variable brings the names that it was computed from."""

    written: frozenset[str]
    returned: frozenset[str]
    lines: tuple[frozenset[str], ...]  # the names that each line reads
    receivers: tuple[
        tuple[str, frozenset[str]], ...
    ]  # each method or attribute, and the names before its dot


def written_names(codes: Collection[CodeType], aliases: Mapping[CodeType, set[str]]) -> set[str]:
    """Return the variables and attributes through which these functions may change something.

    ``aliases`` has the other names that a function goes by, such as that of a variable which holds it.
    """
    summaries = [pair for code in codes for pair in _summaries(code)]
    written, functions, methods = set[str](), set(_CHANGING_FUNCTIONS), set(_CHANGING_METHODS)
    while True:
        size = len(written) + len(functions) + len(methods)
        for code, summary in summaries:
            own_names = {code.co_name, *aliases.get(code, ())}
            own = {name for line in summary.lines if not functions.isdisjoint(line) for name in line}
            own -= functions
            own |= summary.written
            own.update(*(receiver for method, receiver in summary.receivers if method in methods))
            if not written.isdisjoint(own_names):  # a caller writes to what it returns
                own |= summary.returned
            written |= own
            if "self" in own:
                methods |= own_names
            if not own.isdisjoint(parameter_names(code)):
                functions |= own_names
        if size == len(written) + len(functions) + len(methods):
            return written


def parameter_names(code: CodeType) -> set[str]:
    """Return the names of a function's parameters, but for ``self``."""
    return set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self"}


@lru_cache(maxsize=4096)
def _summaries(code: CodeType) -> tuple[tuple[CodeType, _Summary], ...]:
    """Summarise a function, and each function that is defined inside it."""
    steps_by_line = defaultdict[int | None, list[dis.Instruction]](list)
    for step in dis.get_instructions(code):
        steps_by_line[step.positions and step.positions.lineno].append(step)

    written, returned, lines = set[str](), set[str](), list[set[str]]()
    receivers = list[tuple[str, set[str]]]()
    sources = defaultdict[str, set[str]](set)  # of each local variable
    for steps in steps_by_line.values():
        lines.append(read := _names_read(steps))
        for step in steps:
            if step.opname.startswith(("STORE_FAST", "STORE_DEREF")):
                for name in _names_of(step):
                    sources[name] |= read
            elif step.opname in ("RETURN_VALUE", "YIELD_VALUE"):
                returned |= read
            elif step.opname in _WRITING_OPERATIONS:
                written |= _names_within(step, steps)
            elif step.opname in ("LOAD_METHOD", "LOAD_ATTR"):
                receivers.append((step.argval, _names_within(step, steps) - {step.argval}))

    def with_sources(names: set[str]) -> frozenset[str]:
        while more := {source for name in names for source in sources.get(name, ())} - names:
            names = names | more
        return frozenset(names)

    own = _Summary(
        with_sources(written),
        with_sources(returned),
        tuple(map(with_sources, lines)),
        tuple((name, with_sources(receiver)) for name, receiver in receivers),
    )
    inner = [pair for one in code.co_consts if isinstance(one, CodeType) for pair in _summaries(one)]
    return ((code, own), *inner)


def _names_of(step: dis.Instruction) -> list[str]:
    values = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # 3.13 joins two steps in one
    return [value for value in values if isinstance(value, str)]


def _names_read(steps: list[dis.Instruction]) -> set[str]:
    return {name for step in steps if "LOAD_" in step.opname for name in _names_of(step)}


def _names_within(step: dis.Instruction, line: list[dis.Instruction]) -> set[str]:
    """Return the names in a step's expression, as ``rows`` and ``i`` for the store in ``rows[i] = x``."""
    return _names_read([other for other in line if _lies_within(other, step)])


def _lies_within(inner: dis.Instruction, outer: dis.Instruction) -> bool:
    """Return whether a step is part of another's expression on the same line. Without columns, it is."""
    is_joined = inner.opname.count("FAST") == 2  # two steps in one have only the columns of the first
    if inner.positions is None or outer.positions is None or is_joined:
        return True
    ends_on_line = outer.positions.end_lineno == outer.positions.lineno
    end = (outer.positions.end_col_offset if ends_on_line else None) or sys.maxsize
    return (outer.positions.col_offset or 0) <= (inner.positions.col_offset or 0) < end
