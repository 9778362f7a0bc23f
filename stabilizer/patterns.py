"""Choosing modules by name."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

Patterns = str | Sequence[str] | None


def select(names: Iterable[str], include: Patterns, exclude: Patterns) -> list[str]:
    """Names that match ``include`` (default: all) and not ``exclude``, in order.

    Patterns are globs. One that matches a module also matches everything inside it.

    >>> select(["blocks.0.attn", "blocks.1.attn", "head"], "blocks", "*.1")
    ['blocks.0.attn']
    """
    names = list(names)
    kept = set(names) if include is None else _matches(names, include, "include")
    if exclude is not None:
        kept -= _matches(names, exclude, "exclude")
    return [name for name in names if name in kept]


def _matches(names: list[str], patterns: str | Sequence[str], argument: str) -> set[str]:
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} takes glob patterns on module names as strings, not {pattern!r}.")
        found = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not found:
            example = f", such as {names[len(names) // 2]!r}" if names else ""
            raise ValueError(
                f"{argument}={pattern!r} matches no module. Patterns match module names{example}."
            )
        matched.update(found)
    return matched
