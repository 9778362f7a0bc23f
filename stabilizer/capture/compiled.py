"""Measuring compiled code in its one compiled run.

Dynamo would trace our hooks and function mode, so both step aside for each compiled call. A dispatch mode
takes their place. Compiled code still calls attention kernels through the dispatcher, with q and k in hand.

No module hook fires there, so a kernel is known only by its *site*: the place in the generated code that
calls it. When a site is new, the call is repeated once on the side, uncompiled, and each site is matched to
the layer that had the same queries. A layer that matches no site, as hand-written attention does, needs that
side run on every sampled step. The real step always runs compiled.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch import (
    CompiledCall,
    DispatchMode,
    around_compiled_calls,
    before_module_calls,
    compiled_call_site,
    divert_flex_operator,
    global_forward_hook,
    inner_call,
    tree_leaves,
    version,
)
from ..distributed import call_needs_other_ranks
from ..records import AttentionCall
from . import flex, kernels
from .fused import Unmeasurable
from .listeners import Frame, Listener, aside, explain, is_exchange, listeners, observers, report, thread
from .origins import Origins
from .protection import random_state
from .reach import Reach
from .session import Shared, current_mode, hooks, mode_off, tell_missed, uncompiled
from .side_run import Enough, side_run, with_own_caches

_ALIKE = 0.5  # the least cosine between a site's queries and a layer's; the two runs drop out differently


class _Layer(NamedTuple):
    module: nn.Module
    calls: int  # that the module made before this one


class _Queries(NamedTuple):
    """Enough of a call to know it again."""

    shape: tuple[int, ...]
    some: Tensor | None

    @staticmethod
    def of(call: AttentionCall) -> "_Queries":
        some = None if call.query is None else call.query[:4, :, :16, :8].float().flatten().clone()
        return _Queries(call.shape, some)

    def likeness(self, other: "_Queries") -> float:
        if self.some is None or other.some is None or self.shape != other.shape:
            return 0.0
        return float(torch.cosine_similarity(self.some, other.some.to(self.some.device), dim=0).nan_to_num())


@dataclass
class _Learned:
    """What is known of one compiled function, in one place of the model."""

    # Each site's layer and whether that is self-attention. None for a site that is not the model's.
    sites: dict[Any, tuple[_Layer, bool] | None] = field(default_factory=dict)
    codes: dict[int, Any] = field(default_factory=dict)  # kept alive, since sites hold their ids
    tried: bool = False  # a side run
    blind: bool = False  # some layer has no site
    exchanges: bool = False  # tensors with other ranks, which may or may not be parts of sequences
    calls_no_module: bool = False  # though it holds a model, as a moving average's update does
    failure: str | None = None  # why no side run is possible


@contextmanager
def _around(call: CompiledCall) -> Iterator[None]:
    if uncompiled.users:  # somebody else needs it so, as a temperature does
        yield
        return
    region = None
    if observers() and not thread.hands_off:
        with _excused(), mode_off():
            region = _Region(call)
    with hooks.paused(), mode_off(), nullcontext() if region is None else region.watching():
        yield
    if region is not None:
        with _excused():
            region.finish()


keep_compiled = Shared(partial(around_compiled_calls, _around))


@contextmanager
def _excused() -> Iterator[None]:
    """We are inside the user's call, which must not fail for our sake."""
    try:
        yield
    except Exception as error:
        for listener in listeners:
            if listener.miss is not None:
                listener.miss("compiled code", explain(error))


class _Region:
    """One call of compiled code on a sampled step."""

    def __init__(self, call: CompiledCall) -> None:
        self._call, self._frame = call, thread.frames[-1] if thread.frames else None
        self._owner, name = call.target()
        self._whole = self._owner is not None and name == "forward"  # it is a module's call and no more
        self._flex = name == "flex_attention"
        leaves = tree_leaves((call.args, call.kwargs))
        self._tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self._versions = list(map(version, self._tensors))
        self._reach = Reach(call.function, *leaves)
        modules = self._reach.instances(nn.Module)
        if self._whole:  # what else it reaches is its own business
            modules = [m for m in (self._owner, *leaves) if isinstance(m, nn.Module)]
        inner = {id(part) for module in modules for child in module.children() for part in child.modules()}
        self._modules = modules = [module for module in modules if id(module) not in inner]
        self._models = [model for model in modules if any(map(_is_watched, model.modules()))]
        self._sharded = any(map(call_needs_other_ranks, self._models))

        place = None if self._frame is None else (id(self._frame.module), self._frame.calls)
        watchers = tuple(listener.modules for listener in observers())
        key = name, getattr(call.function, "__code__", None), tuple(map(id, modules)), place, watchers
        self._learned: _Learned = observers()[0].learned.setdefault(key, _Learned())
        if self._sharded and not self._whole:  # FSDP would not survive a forward pass that is cut short
            self._learned.failure = "it is a function that calls a sharded model"
        elif not self._whole and self._reach.has_iterator():  # the training run would lose what it took
            self._learned.failure = "it takes items from an iterator or a queue. Pass it its batch instead"
        self._arguments = with_own_caches((call.args, call.kwargs))
        self._rewinds = random_state(), self._reach.save()

        self._counts = Counter[Any]()
        self._measured: set[_Layer] = set()
        self._unnamed: dict[Any, _Queries] = {}  # by site, in the order of the calls

    def watching(self) -> AbstractContextManager[object]:
        # CUDA graphs would record our kernels with the model's, and a replay calls no operator.
        unseen = self._flex or self._call.cuda_graphs or (self._whole and not self._models)
        return nullcontext() if unseen else DispatchMode(self._dispatch)

    def finish(self) -> None:
        learned, frame = self._learned, self._frame
        if self._flex:
            return self._report_flex()
        strangers = self._unnamed.keys() - learned.sites.keys()
        lacking = learned.blind or strangers or not learned.tried or (learned.sites and not self._counts)
        # Every rank must agree on a sharded side run, so only what is the same on all can call for one.
        agreed = not self._sharded or not learned.tried or not learned.sites
        if lacking and self._may_attend() and agreed and learned.failure is None:
            self._run_aside()
        if lacking and (learned.failure or not agreed) and self._may_attend():
            self._give_up(learned.failure or "it is sharded, and only partly in fused kernels")
        if frame is not None:
            frame.attended |= bool(self._measured)
            frame.calls = max([frame.calls, *(n + 1 for m, n in self._measured if m is frame.module)])

    def _may_attend(self) -> bool:
        """Whether it is a forward pass that may hold the model's attention, unlike an optimizer's step."""
        named = self._frame is not None and self._frame.named_attention
        if self._counts or self._tensors or self._whole:
            return bool(self._counts or self._models or named)
        only_steps = "step" in self._reach.names and "backward" not in self._reach.names
        return bool(self._models or named) and not only_steps and not self._learned.calls_no_module

    def _dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = inner_call(func, args, kwargs)
        self._learned.exchanges |= is_exchange(getattr(func, "__name__", ""))
        if kernels.is_kernel(call[0]) and observers():
            with _excused():  # now, since Inductor reuses its buffers
                self._meet(partial(kernels.read, *call))
        return func(*args, **kwargs)

    def _meet(self, read: Callable[[], AttentionCall]) -> None:
        learned = self._learned
        places, modules = compiled_call_site()
        if self._sharded:  # one rank may recompile alone, and could not learn its new sites
            places = []
        learned.codes |= {id(code): code for code, _ in places}
        where = tuple((id(code), offset) for code, offset in places), tuple(map(id, modules))
        self._counts[where] += 1
        site = where, self._counts[where]
        if (known := learned.sites.get(site)) is not None:
            self._report(known[0], lambda: replace(read(), self_attention=known[1]))
        elif learned.failure is not None:  # the nearest module that we know of lends its name
            only = self._modules if len(self._modules) == 1 and self._frame is None else []
            around = [*only, *([self._frame.module] if self._frame else []), self._owner, *modules]
            module = next((m for m in reversed(around) if m is not None), None)
            if module is not None and _is_watched(module):
                self._report(_Layer(module, sum(layer.module is module for layer in self._measured)), read)
        else:
            self._unnamed[site] = _Queries((), None)
            with aside(), suppress(Unmeasurable):  # the side run will say why
                self._unnamed[site] = _Queries.of(read())

    def _report(self, layer: _Layer, read: Callable[[], AttentionCall]) -> None:
        self._measured.add(layer)
        doubtful = self._learned.exchanges and self._learned.failure is not None  # no side run has told
        report(Frame(layer.module, calls=layer.calls, exchanged=doubtful), read)

    def _run_aside(self) -> None:
        """Measure the layers that the compiled run did not, and learn which sites are theirs."""
        learned, real = self._learned, list(listeners)
        modules = {str(id(m)): m for listener in real for m in listener.originals.values() if _is_watched(m)}
        pending = {key for key, module in modules.items() if Frame(module).named_attention}
        found: list[tuple[_Layer, _Queries, bool | Tensor]] = []
        attended = 0

        def forward(key: str, call: AttentionCall | str) -> None:
            """Pass a call, or the reason why there is none, on to the real listeners."""
            nonlocal attended
            number, _, later = key.partition("/")
            layer, attended = _Layer(modules[number], int(later or 1) - 1), attended + 1
            if layer not in self._measured:
                seen = _Queries((), None) if isinstance(call, str) else _Queries.of(call)
                found.append((layer, seen, not isinstance(call, str) and call.self_attention))
                for listener in real:
                    name = Frame(layer.module, calls=layer.calls).layer(listener)
                    tell: Any = listener.miss if isinstance(call, str) else listener.observe
                    if name is not None and tell is not None:
                        tell(name, call)

        def leave(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            for listener in real:
                if listener.leave is not None:
                    listener.leave(module, args, kwargs)

        def leave_when_done(module: nn.Module, *_: Any) -> None:
            """What follows the forward pass in a training step may log, count or go backward."""
            pending.discard(str(id(module)))
            if len(thread.frames) == depth and attended >= max(self._counts.total(), 1) and not pending:
                raise Enough

        depth, learned.tried = len(thread.frames), True
        if list(map(version, self._tensors)) != self._versions:
            learned.failure = "it changes its inputs in place"
            return
        devices = {t.device for t in (*self._tensors, *(p for m in self._models for p in m.parameters()))}
        holders = [*self._modules, *([self._frame.module] if self._frame else [])]
        names = {id(module): key for key, module in modules.items()}
        listeners[:] = [Listener(frozenset(names), names, forward, forward, leave=leave)]
        rewind_random, rewind_python = self._rewinds
        restore_random, restore_python, called = random_state(), self._reach.save(), list[nn.Module]()
        try:
            rewind_random()  # so that LayerDrop skips the same layers
            rewind_python()  # so that it takes the same batch
            ending = nullcontext() if self._whole else global_forward_hook(leave_when_done)
            running = side_run(holders, devices, sharded=self._sharded, given=[self._call.function])
            with running, ending, before_module_calls(called.append):
                self._call.function(*self._arguments[0], **self._arguments[1])
        except Exception as error:
            if self._whole or attended < max(self._counts.total(), 1):  # else it came after the forward pass
                learned.failure = explain(error)
                return
        finally:
            listeners[:] = real
            restore_python()
            restore_random()
            learned.calls_no_module = not called and not attended
        pairs = _match(list(self._unnamed.values()), [queries for _, queries, _ in found])
        for i, site in enumerate(self._unnamed):
            learned.sites[site] = (found[pairs[i]][0], bool(found[pairs[i]][2])) if i in pairs else None
        learned.blind = len(pairs) < len(found)
        self._measured |= {layer for layer, _, _ in found}

    def _give_up(self, why: str) -> None:
        """Name what was left unmeasured, as far as that can be told without running it."""
        if self._measured and not self._unnamed and not self._learned.blind:
            return
        parts = [part for model in self._models for part in model.modules()]
        named = [part for part in parts if Frame(part).named_attention]
        done = {layer.module for layer in self._measured}
        for module in named or self._models or ([self._frame.module] if self._frame else []):
            if done.isdisjoint(module.modules()):
                tell_missed(module, f"it is in compiled code that cannot be run a second time, as {why}")

    def _report_flex(self) -> None:
        """The call is ``flex_attention`` itself, so its arguments say all, and nothing need run again."""

        def read(*args: Any) -> None:
            arguments = dict(zip(flex.PARAMETERS, flex.as_compiled(args), strict=False))
            assert self._frame is not None
            report(self._frame, partial(flex.read, arguments, mode.origins if mode else Origins()))
            raise Enough

        mode = current_mode()
        if self._frame is not None:
            with mode_off(), uncompiled, divert_flex_operator(read), suppress(Enough):
                self._call.function(*self._call.args, **self._call.kwargs)


def _match(sites: list[_Queries], layers: list[_Queries]) -> dict[int, int]:
    """Each site's layer, by number. Inductor keeps the order of calls, unless they are independent."""
    if len(sites) == len(layers) and all(a.likeness(b) > _ALIKE for a, b in zip(sites, layers, strict=True)):
        return dict(enumerate(range(len(sites))))
    pairs: dict[int, int] = {}
    scores = [(a.likeness(b), i, j) for i, a in enumerate(sites) for j, b in enumerate(layers)]
    for likeness, i, j in sorted(scores, key=lambda score: -score[0]):
        if likeness > _ALIKE and i not in pairs and j not in pairs.values():
            pairs[i] = j
    # A copy of the model, as in DPO or under a moving average, has the same queries only for now.
    doubtful = {j for likeness, i, j in scores if likeness > _ALIKE and i not in pairs}
    return {i: j for i, j in pairs.items() if j not in doubtful}


def _is_watched(module: nn.Module) -> bool:
    return any(id(module) in listener.modules for listener in listeners)
