"""The Python state that some code can get at, found by following the names that it uses.

Code that runs a second time must find its counters, lists and generators as the first run did, and leave them
as the first run left them. The user's own functions and classes are followed. So are the objects of a
package that the model comes from. Other installed packages are not, since their objects may belong to other
threads, or describe files and sockets.

The work must not grow with the user's data. So a long container, and whatever lies beyond a budget, is *left
out*: it is neither searched nor saved, and code that may change it is not run again.
"""

import dis
import heapq
import io
import itertools
import math
import operator
import random
import sys
import sysconfig
import threading
from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch import registered
from ..errors import ChangesLargeData
from .written_names import parameter_names, written_names

CONTAINERS = (list, dict, set, deque)
_CONSTANTS = (str, bytes, int, float, complex, type(None))
MAX_ITEMS = 1000  # a longer container is taken for data, and is left out
ITEM_BUDGET = 10_000  # items and attributes in one search, which then takes milliseconds
_CONTAINER_COST = 10  # to search and save a container takes about as long as this many items
_MAX_STATISTIC_SIZE = 2**16  # elements: a tensor up to this size may be a running statistic
_IMPLICIT_NAMES = ("forward", "__call__", "__getitem__", "__setitem__", "__iter__", "__next__", "__enter__")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_WRAPPER_PACKAGES = {
    "torch",
    "lightning",
    "pytorch_lightning",
    "deepspeed",
    "stabilizer",
}  # they only wrap a model
_UNSET: Any = object()


class Variable(NamedTuple):
    """A global, an attribute, an item, or a variable that a closure has captured."""

    holder: Any  # a dict, a class or a cell
    name: Any

    def get(self) -> Any:
        if isinstance(self.holder, CellType):
            with suppress(ValueError):  # it is empty
                return self.holder.cell_contents
            return _UNSET
        return (vars(self.holder) if isinstance(self.holder, type) else self.holder).get(self.name, _UNSET)

    def set(self, value: Any) -> None:
        if self.get() is value:
            return
        if isinstance(self.holder, dict):
            self.holder.pop(self.name) if value is _UNSET else self.holder.update({self.name: value})
        else:
            name = "cell_contents" if isinstance(self.holder, CellType) else self.name
            delattr(self.holder, name) if value is _UNSET else setattr(self.holder, name, value)


class ReachableState:
    """Everything that the functions and objects given to `add` lead to.

    A module leads to its ``forward`` and to those of its attributes and children that the code names.
    """

    def __init__(self, *roots: Any) -> None:
        self.names = set(_IMPLICIT_NAMES)  # of the attributes and globals that the code uses
        self.values: dict[int, Any] = {}  # by id
        self._variables: dict[tuple[int, str], Variable] = {}  # globals and closures
        self._namespaces: list[tuple[Any, Any]] = []  # each object, and the mapping of its attributes
        self._followed: set[int] = set()  # functions that are followed even if they are installed
        self._packages: set[str] = set()  # that the modules' classes come from
        self._codes: set[CodeType] = set()
        self._budget: float = ITEM_BUDGET
        self._waiting: list[tuple[bool, int, int, Any]] = []  # a heap: is nested, length, order, container
        self._order = itertools.count()
        self._arguments: set[int] = set()  # ids of the values that code gets through a parameter
        self._holders = defaultdict[int, list[int]](list)  # by id, the searched containers that hold a value
        self._containers: list[Any] = []  # those that `save` copies
        self._left_out: list[Any] = []
        self._lengths: list[tuple[Any, int]] = []  # of the containers that are left out
        self.add(*roots)

    def add(self, *roots: Any) -> None:
        """Take in everything that these functions and objects lead to."""
        self._followed |= {id(getattr(root, "__func__", root)) for root in roots}
        self._arguments.update(map(id, roots))
        self._search(list(reversed(roots)))  # modules first, for their packages

    def protect_left_out_data(self, *, may_refuse: bool) -> None:
        """Raise `ChangesLargeData` if the code may change data that is left out. Call it before `save`.

        Without ``may_refuse``, as when other ranks wait for the replay, that data is taken in at any cost.
        """
        if not self._may_change_left_out_data():
            return
        if may_refuse:
            raise ChangesLargeData
        self._budget, self._lengths = math.inf, []
        left_out, self._left_out = self._left_out, []
        self._search([inner for value in left_out for inner in self._values_in(value)])

    def left_out_data_changed_length(self) -> bool:
        """Return whether a container that is left out has grown or shrunk since it was found."""
        return any(_length(container) != length for container, length in self._lengths)

    def drop_appended_items(self) -> None:
        """Cut each list that is left out back to the length that it had when it was found."""
        for container, length in self._lengths:
            if isinstance(container, list):
                del container[length:]

    def instances(self, kind: Any) -> list[Any]:
        """Return the values of this class, by their type, since a proxy's ``__class__`` may run code."""
        return [value for value in self.values.values() if issubclass(type(value), kind)]

    def uses(self, holder: Any, name: str | None) -> bool:
        """Return whether the code may read this variable or attribute, or with no ``name``, any of it."""
        if name is None:
            return id(holder) in self.values
        return (id(holder), name) in self._variables or (id(holder) in self.values and name in self.names)

    def has_iterator(self) -> bool:
        """Return whether the code may take items from an iterator, a queue or a file, for good."""
        reads = not self.names.isdisjoint(("read", "readline", "readinto"))
        iterators = [one for one in self.instances(Iterator) if reads or not isinstance(one, io.IOBase)]
        queues = [value for value in self.values.values() if hasattr(type(value), "get_nowait")]
        return bool(iterators or (queues and not self.names.isdisjoint(("get", "get_nowait"))))

    def iterator_variables(self) -> list[Variable]:
        """Return the variables and attributes that hold an iterator other than a file."""
        iterators = {id(one) for one in self.instances(Iterator) if not isinstance(one, io.IOBase)}
        if not iterators:
            return []
        attributes = [Variable(vars(one), name) for one in self.instances(nn.Module) for name in vars(one)]
        return [one for one in (*self._all_variables(), *attributes) if id(one.get()) in iterators]

    def save(self) -> Callable[[], None]:
        """Return a function that puts it all back to how it is now, but for the attributes of modules."""
        steps: list[Callable[[], object]] = [partial(one.set, one.get()) for one in self._all_variables()]
        steps += [
            partial(self._delete_new_attributes, space, set(space))
            for owner, space in self._namespaces
            if not isinstance(owner, type | nn.Module)
        ]
        steps += [partial(_refill, one, _items(one)) for one in self._containers]
        steps += filter(None, map(_save_generator, self.values.values()))

        def restore() -> None:
            for step in steps:
                step()

        return restore

    def copy_small_tensors(self) -> None:
        """Give the code copies of its running statistics to write to. Call `save` first."""
        small = [one for one in self._containers if _length(one) <= MAX_ITEMS]
        items = [Variable(one, key) for one in small if isinstance(one, dict) for key in one]
        for variable in (*self._all_variables(), *items):
            if (
                type(value := variable.get()) is Tensor
                and not value.is_nested
                and value.numel() <= _MAX_STATISTIC_SIZE
            ):
                variable.set(value.clone())

    def _all_variables(self) -> Iterator[Variable]:
        yield from self._variables.values()
        for owner, space in self._namespaces:
            if isinstance(owner, type):
                yield from (Variable(owner, name) for name in self._used_names(space))
            elif not isinstance(owner, nn.Module):
                yield from (Variable(space, name) for name in space.keys() & self.names)

    def _delete_new_attributes(self, space: dict[str, Any], earlier: set[str]) -> None:
        for name in (space.keys() - earlier) & self.names:
            del space[name]

    def _search(self, pending: list[Any]) -> None:
        """Take in these values and all that they lead to. Containers come last, as they use up the budget."""
        known_names = known_namespaces = 0
        while True:
            while pending:
                if self._is_new(value := pending.pop()):
                    self.values[id(value)] = value
                    pending += self._values_in(value)
            unread = self._namespaces[known_namespaces if known_names == len(self.names) else 0 :]
            known_names, known_namespaces = len(self.names), len(self._namespaces)
            pending = [space[name] for _, space in unread for name in self._used_names(space)]
            while self._waiting and not pending:
                pending = self._open(heapq.heappop(self._waiting)[-1])
            if not pending:
                return

    def _open(self, container: Any) -> list[Any]:
        """Return a container's items and pay for them, or leave it out and return at most a class."""
        length = _length(container)
        is_long = length > MAX_ITEMS
        if length > max(self._budget, 0) or (is_long and self._budget != math.inf):
            self._left_out.append(container)
            self._lengths.append((container, length))
            return _class_of_first_item(container)  # its methods show what a call on an item may change
        self._budget -= (length + _CONTAINER_COST) if length else 0
        if not isinstance(container, tuple):
            self._containers.append(container)
        if is_long:
            return []
        items = list(dict.values(container) if isinstance(container, dict) else container)
        for item in items:
            self._holders[id(item)].append(id(container))
        return items

    def _may_change_left_out_data(self) -> bool:
        """Return whether the code writes through a name that leads to data that is left out."""
        if not self._left_out:
            return False
        leading, pending = set[int](), list(map(id, self._left_out))
        while pending:
            if (key := pending.pop()) not in leading:
                leading.add(key)
                pending += self._holders.get(key, ())
        named = [(one.name, one.get()) for one in self._variables.values()]
        named += [(name, space[name]) for _, space in self._namespaces for name in self._used_names(space)]
        names = {name for name, value in named if id(value) in leading}
        if not leading.isdisjoint(self._arguments):
            names.update(*map(parameter_names, self._codes))
        aliases = defaultdict[CodeType, set[str]](set)
        for name, value in named:
            for code in _codes_called_by(value):
                aliases[code].add(name)
        return not names.isdisjoint(written_names(self._codes, aliases))

    def _used_names(self, space: Any) -> list[str]:
        return [name for name in list(space) if name in self.names and name not in _MODULE_INTERNALS]

    def _is_new(self, value: Any) -> bool:
        return id(value) not in self.values and not issubclass(type(value), _CONSTANTS)

    def _values_in(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind is FunctionType:
            return self._values_in_function(value)
        if kind is MethodType:
            return [value.__self__, value.__func__]
        if issubclass(kind, partial):
            self._arguments.update(map(id, (*value.args, *value.keywords.values())))
            return [value.func, *value.args, *value.keywords.values()]
        if kind in (property, staticmethod, classmethod):
            return [value.fget if kind is property else value.__func__]
        if issubclass(kind, UserDict):
            self._holders[id(value.data)].append(id(value))
            return [value.data]
        if issubclass(kind, (*CONTAINERS, tuple)):
            # State is short and has a name of its own, so the budget goes to such containers first.
            heapq.heappush(
                self._waiting, (id(value) in self._holders, _length(value), next(self._order), value)
            )
            return []
        if issubclass(kind, nn.Module):
            self._namespaces += [(value, space) for space in (vars(value), *registered(value))]
            self._packages |= {kind.__module__.partition(".")[0]} - _WRAPPER_PACKAGES
            return [kind, kind.forward]
        if issubclass(kind, ModuleType):
            if not is_installed(vars(value).get("__name__")):
                self._namespaces.append((value, vars(value)))
        elif issubclass(kind, type):
            if self._is_followed_class(value):
                self._namespaces.append((value, vars(value)))
                return list(value.__bases__)
        elif kind in (SimpleNamespace, threading.local) or (
            self._is_followed_class(kind) and not issubclass(kind, Tensor)
        ):
            attributes = getattr(value, "__dict__", {})
            if len(attributes) > max(self._budget, 0):
                self._left_out.append(value)
            else:
                self._budget -= len(attributes)
                self._namespaces.append((value, attributes))
            return [kind]
        return []

    def _is_followed_class(self, kind: type) -> bool:
        return not is_installed(kind.__module__) or kind.__module__.partition(".")[0] in self._packages

    def _values_in_function(self, function: FunctionType) -> list[Any]:
        names, global_names = _names_in(function.__code__)
        self.names |= names
        self._codes.add(function.__code__)
        wrapped = [vars(function).get("__wrapped__")]
        home = function.__globals__.get("__name__", "")
        if is_installed(home) and (id(function) not in self._followed or home.startswith("torch.")):
            return wrapped
        variables = [Variable(function.__globals__, name) for name in global_names]
        variables += map(Variable, function.__closure__ or (), function.__code__.co_freevars)
        self._variables |= {(id(one.holder), one.name): one for one in variables}
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._arguments.update(map(id, defaults))
        return [*wrapped, *defaults, *(one.get() for one in variables)]


@cache
def is_installed(module_name: str | None) -> bool:
    """Return whether a Python module belongs to the standard library or to an installed package."""
    name = module_name or ""
    if name.partition(".")[0] in ("torch", "stabilizer", *sys.builtin_module_names):
        return True
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    in_packages = "site-packages" in path or "dist-packages" in path
    return name != "__main__" and (in_packages or path.startswith(sysconfig.get_path("stdlib")))


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return all names and strings in some code and its inner functions, and the names of its globals."""
    names = {name for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    global_names = {step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname}
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        names |= _names_in(inner)[0]
        global_names |= _names_in(inner)[1]
    return frozenset(names), frozenset(global_names)


def _codes_called_by(value: Any) -> Iterator[CodeType]:
    """Yield the code of a function or a method, and of those that its partials and decorators wrap."""
    if type(value) is MethodType:
        yield from _codes_called_by(value.__func__)
    elif issubclass(type(value), partial):
        yield from _codes_called_by(value.func)
    elif type(value) is FunctionType:
        yield value.__code__
        yield from _codes_called_by(vars(value).get("__wrapped__"))


def _base_class(container: Any) -> Any:
    """Return the built-in class of a container, whose methods run no code of a subclass."""
    for kind in (*CONTAINERS, tuple):
        if isinstance(container, kind):
            return kind


def _length(container: Any) -> int:
    return int(_base_class(container).__len__(container))


def _class_of_first_item(container: Any) -> list[type]:
    items = (
        dict.values(container) if isinstance(container, dict) else _base_class(container).__iter__(container)
    )
    return [type(item) for item in itertools.islice(items, 1)]


def _items(container: Any) -> list[Any]:
    """List a container's items. A dict's keys and values take turns."""
    if isinstance(container, dict):
        return [part for item in list(container.items()) for part in item]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    """Give a container these `_items` again, unless it still has them."""
    now = _items(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        container.update(items) if isinstance(container, set) else container.extend(items)


def _save_generator(value: Any) -> Callable[[], object] | None:
    """Return a function that rewinds a random number generator of Python, NumPy or torch, or else None."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if kind is random.Random:
        return partial(value.setstate, value.getstate())
    if kind is torch.Generator or (numpy and kind is numpy.RandomState):
        return partial(value.set_state, value.get_state())
    if numpy and kind is numpy.Generator:
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None
