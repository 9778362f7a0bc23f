"""Choosing modules by name."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

Patterns = str | Sequence[str] | None
Aliases = Mapping[str, Sequence[str]]  # further names by which a module can be chosen


def select(
    names: Iterable[str], include: Patterns, exclude: Patterns, *, aliases: Aliases | None = None
) -> list[str]:
    """Names that match ``include`` (default: all) and not ``exclude``, in order.

    Patterns are globs. One that matches a module also matches everything inside it.

    >>> select(["blocks.0.attn", "blocks.1.attn", "head"], "blocks", "*.1")
    ['blocks.0.attn']
    """
    names, aliases = list(names), aliases or {}
    kept = set(names) if include is None else _matches(names, aliases, include, "include")
    if exclude is not None:
        kept -= _matches(names, aliases, exclude, "exclude")
    return [name for name in names if name in kept]


def matches(pattern: str, *names: str) -> bool:
    """Whether the glob matches one of a module's names, or a module around it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for name in names)


def _matches(names: list[str], aliases: Aliases, patterns: str | Sequence[str], argument: str) -> set[str]:
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} takes glob patterns on module names as strings, not {pattern!r}.")
        found = [name for name in names if matches(pattern, name, *aliases.get(name, ()))]
        if not found:
            example = f", such as {names[len(names) // 2]!r}" if names else ""
            raise ValueError(
                f"{argument}={pattern!r} matches no module. Patterns match module names{example}."
            )
        matched.update(found)
    return matched
