"""Telling from a forward hook's source whether it only looks at a module's call, or takes part in it.

Calling the hook to find out would be the second call that is to be avoided, and compiled code does not show
what its hooks did. So the source is read. A hook only looks if it returns nothing new, and changes none of
the tensors that it is given. Whatever cannot be shown to do so is taken to be part of the model.
"""

import ast
import builtins
import inspect
import linecache
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..._torch import registered
from .reachable import CONTAINERS, Variable, is_installed

Write = tuple[Any, str | None]  # an object and its attribute or variable, or a container and None

_MAX_DEPTH = 6  # of calls within calls
_ADDING = {"append", "appendleft", "extend", "insert", "add", "update", "clear", "__setitem__"}  # return None
_MUTATING = _ADDING | {"pop", "popleft", "popitem", "remove", "setdefault", "set", "reset"}
_DYNAMIC = {"setattr", "delattr", "exec", "eval", "__setattr__"}
_GRADIENT_WATCHERS = {"register_hook", "retain_grad"}
_TORCH_REPORTING = ("torch.utils.tensorboard", "torch.serialization", "torch.cuda")


class _Value(Enum):
    """Stands for what is not known until the hook runs."""

    LAST_ARGUMENT = 1  # returning it changes nothing
    GIVEN = 2  # may share memory with an argument
    NEW_CONTAINER = 3
    UNKNOWN = 4


@dataclass(frozen=True, eq=False)
class _Item:
    """Some item of a container."""

    container: Any


class _MayChangeModel(Exception):
    """The hook may change what the model computes."""


def observer_writes(hook: Callable[..., Any], module: nn.Module | None, arguments: int) -> list[Write] | None:
    """Return what a hook that only looks writes to, such as its own list. None if it may change the call.

    ``module`` is None for a global hook. ``arguments`` is how many the hook is given after the module.
    """
    writes: list[Write] = []
    given = [_Value.GIVEN if module is None else module, *[_Value.GIVEN] * (arguments - 1)]
    try:
        results = _SourceReader(hook, [*given, _Value.LAST_ARGUMENT], {}, writes, depth=0).read()
    except Exception:  # also where there is no source
        return None
    return writes if all(one is None or one is _Value.LAST_ARGUMENT for one in results) else None


def defining_module(function: Any) -> str:
    """Return the name of the Python module that defines a function, a method or a callable object."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__module__", None) or type(getattr(function, "__self__", function)).__module__


class _SourceReader:
    """Goes through one call of a function, and raises `_MayChangeModel` at anything that may do so."""

    def __init__(
        self, function: Any, args: list[Any], kwargs: dict[str, Any], writes: list[Write], *, depth: int
    ) -> None:
        while not isinstance(function, FunctionType):
            if isinstance(function, partial):
                function, args, kwargs = function.func, [*function.args, *args], function.keywords | kwargs
            elif isinstance(function, MethodType):
                function, args = function.__func__, [function.__self__, *args]
            elif isinstance(method := inspect.getattr_static(type(function), "__call__"), FunctionType):
                function, args = method, [function, *args]
            else:
                raise _MayChangeModel
        if depth > _MAX_DEPTH:
            raise _MayChangeModel
        signature = inspect.signature(function, follow_wrapped=False)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        self._locals = {
            name: _Value.GIVEN if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) else bound.arguments[name]
            for name, one in signature.parameters.items()
        }
        self._function, self._writes, self._depth = function, writes, depth
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._globals: set[str] = set()  # that it declares, to assign to them
        self._results: list[Any] = []

    def read(self) -> list[Any]:
        """Return the values that the call may return."""
        for _ in range(2):  # in a loop, a variable is used above the line that sets it
            for node in _definitions(self._function.__code__):
                if isinstance(node, ast.Lambda):
                    self._results.append(self._visit(node.body))
                else:
                    for statement in node.body:
                        self._visit(statement)
        return self._results

    def _visit(self, node: ast.AST | None) -> Any:
        """Check a statement, or check an expression and return its value."""
        match node:
            case None:
                return None
            case ast.Constant():
                return node.value
            case ast.Name():
                return self._look_up(node.id)
            case ast.Attribute():
                return _attribute(self._visit(node.value), node.attr)
            case ast.Subscript():
                return _item(self._visit(node.value), self._visit(node.slice))
            case ast.Call():
                return self._call(node, for_effect=False)
            case ast.Expr(value=ast.Call() as call):
                self._call(call, for_effect=True)
            case ast.Return():
                self._results.append(self._visit(node.value))
            case ast.Global():
                self._globals.update(node.names)
            case ast.Assign():
                for target in node.targets:
                    self._assign(target, self._visit(node.value))
            case ast.AnnAssign() | ast.NamedExpr():
                self._assign(node.target, value := self._visit(node.value))
                return value
            case ast.AugAssign():
                if _is_given(self._visit(node.target)) or isinstance(self._visit(node.target), nn.Parameter):
                    raise _MayChangeModel
                self._assign(node.target, _derived(self._visit(node.value)))
            case ast.Delete():
                for target in node.targets:
                    self._assign(target, _Value.UNKNOWN)
            case ast.Yield() | ast.YieldFrom() | ast.Match():
                raise _MayChangeModel
            case _:
                if isinstance(node, ast.For | ast.comprehension):
                    self._assign(node.target, _derived(self._visit(node.iter)))
                values = [self._visit(child) for child in ast.iter_child_nodes(node)]
                is_new = isinstance(node, ast.Dict | ast.List | ast.DictComp | ast.ListComp)
                return _Value.NEW_CONTAINER if is_new else _derived(*values)
        return None

    def _look_up(self, name: str) -> Any:
        if name in self._locals:
            return self._locals[name]
        if name in self._cells:
            return Variable(self._cells[name], name).get()
        if name in (*self._function.__code__.co_varnames, *self._function.__code__.co_cellvars):
            return _Value.UNKNOWN
        return self._function.__globals__.get(name, vars(builtins).get(name, _Value.UNKNOWN))

    def _assign(self, target: ast.AST, value: Any) -> None:
        match target:
            case ast.Name(id=name) if name in self._cells or name in self._globals:
                self._writes.append((self._cells.get(name, self._function.__globals__), name))
            case ast.Name(id=name):
                earlier = self._locals.get(name, value)
                self._locals[name] = value if earlier is value else _derived(earlier, value)
            case ast.Attribute():
                self._write(self._visit(target.value), target.attr)
            case ast.Subscript():
                self._write(self._visit(target.value), None)
            case _:  # several targets
                for part in getattr(target, "elts", None) or [getattr(target, "value", None)]:
                    self._assign(part, _derived(value))

    def _write(self, holder: Any, name: str | None) -> None:
        if holder is _Value.NEW_CONTAINER:
            return
        if isinstance(holder, _Value | _Item | Tensor):
            raise _MayChangeModel
        self._writes.append((holder, name))

    def _call(self, node: ast.Call, *, for_effect: bool) -> Any:
        """Check a call and return its value. ``for_effect`` is whether the value is thrown away."""
        args = [self._visit(argument) for argument in node.args]
        kwargs = {keyword.arg or "**": self._visit(keyword.value) for keyword in node.keywords}
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        if (name.endswith("_") and name not in _ADDING) or name in _DYNAMIC or {"out", "inplace"} & {*kwargs}:
            raise _MayChangeModel
        owner = self._visit(node.func.value) if isinstance(node.func, ast.Attribute) else None
        result = _derived(owner, *args, *kwargs.values())
        is_container = isinstance(owner, CONTAINERS) or owner is _Value.NEW_CONTAINER
        if is_container or (isinstance(owner, _Item) and name in ("append", "extend")):
            container = owner.container if isinstance(owner, _Item) else owner
            if name in _MUTATING:
                self._write(container, None)
            return None if name in _ADDING else _item(container, _Value.UNKNOWN)
        if _is_given(owner) or isinstance(owner, Tensor):
            if name in _MUTATING - {"add"} or (for_effect and name not in _GRADIENT_WATCHERS):
                raise _MayChangeModel
            return _Value.GIVEN

        function = self._visit(node.func)
        if isinstance(function, _Value | _Item | nn.Module):
            if for_effect or _is_given(result):
                raise _MayChangeModel
            return result
        home = defining_module(function)
        if is_installed(home) and home.partition(".")[0] != defining_module(self._function).partition(".")[0]:
            in_torch = home.partition(".")[0] == "torch" and not home.startswith(_TORCH_REPORTING)
            if (in_torch and for_effect) or (home.startswith("torch.distributed") and _is_given(result)):
                raise _MayChangeModel
            if name in _MUTATING and owner is not None and not isinstance(owner, ModuleType):
                self._write(owner, None)
            return None if _returns_nothing(function) else result
        if "**" in kwargs or any(isinstance(argument, ast.Starred) for argument in node.args):
            raise _MayChangeModel
        results = _SourceReader(function, args, kwargs, self._writes, depth=self._depth + 1).read() or [None]
        return results[0] if all(one is results[0] for one in results) else _derived(*results)


def _is_given(value: Any) -> bool:
    return isinstance(value, _Value) and value is not _Value.UNKNOWN


def _derived(*values: Any) -> _Value:
    return _Value.GIVEN if any(map(_is_given, values)) else _Value.UNKNOWN


def _attribute(owner: Any, name: str) -> Any:
    """Look up an attribute without running a property."""
    if isinstance(owner, _Value | _Item):
        return _derived(owner)
    if isinstance(owner, Tensor):  # as `weight.data`
        return _Value.GIVEN
    for table in registered(owner) if isinstance(owner, nn.Module) else ():
        if name in table:
            return table[name]
    found = inspect.getattr_static(owner, name, _Value.UNKNOWN)
    if isinstance(found, FunctionType) or (inspect.ismethoddescriptor(found) and callable(found)):
        return getattr(owner, name)
    return _Value.UNKNOWN if inspect.isdatadescriptor(found) or inspect.ismethoddescriptor(found) else found


def _item(container: Any, key: Any) -> Any:
    if not isinstance(container, CONTAINERS):
        return _Value.GIVEN if isinstance(container, Tensor) else _derived(container)
    if isinstance(container, dict) and isinstance(key, str | int) and key in container:
        return container[key]
    return _Item(container)


def _returns_nothing(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return function is print
    try:
        nodes = [node for definition in _definitions(code) for node in ast.walk(definition)]
    except _MayChangeModel:
        return False
    lambdas = [node for node in nodes if isinstance(node, ast.Lambda)]
    return not lambdas and not any(node.value for node in nodes if isinstance(node, ast.Return))


@lru_cache(maxsize=1024)
def _definitions_at(path: str, line: int, name: str, code: CodeType) -> list[ast.FunctionDef | ast.Lambda]:
    """Parse the functions that begin on this line. ``code`` keys the cache: a notebook reuses paths."""
    found: list[ast.FunctionDef | ast.Lambda] = []
    for node in ast.walk(ast.parse("".join(linecache.getlines(path)))):
        if isinstance(node, ast.FunctionDef | ast.Lambda) and getattr(node, "name", "<lambda>") == name:
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found += [node] if first == line else []
    return found


def _definitions(code: CodeType) -> list[ast.FunctionDef | ast.Lambda]:
    """Return a function's syntax tree, or those of all lambdas on its line, which cannot be told apart."""
    if found := _definitions_at(code.co_filename, code.co_firstlineno, code.co_name, code):
        return found
    raise _MayChangeModel
