"""Wraps one method of one trainer for as long as it trains, where the framework offers no hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def wrapped_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have ``owner.name(...)`` call ``wrapper(original, ...)``.

    Several callbacks end in the order in which they began. So a wrapper that has ended only passes calls on,
    until the last to end removes them all.
    """
    original, own_before = getattr(owner, name), vars(owner).get(name)

    def method(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if "replaced" in vars(method) else wrapper(original, *args, **kwargs)

    setattr(owner, name, method)
    try:
        yield
    finally:
        vars(method)["replaced"] = own_before
        while "replaced" in getattr(top := vars(owner).get(name), "__dict__", ()):
            delattr(owner, name)
            if (replaced := vars(top)["replaced"]) is not None:
                setattr(owner, name, replaced)
