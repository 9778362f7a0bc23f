"""Measuring compiled code in its one compiled run.

Dynamo would trace our hooks and function mode, so both step aside for each compiled call. A dispatch mode
takes their place. Compiled code still calls attention kernels through the dispatcher, with q and k in hand.

No module hook fires there, so a kernel is known only by its *site*: the place in the generated code that
calls it. When a site is new, the call is replayed once, uncompiled, and each site is matched to
the layer that had the same queries. A layer that matches no site, as hand-written attention does, needs that
replay on every sampled step. The real step always runs compiled.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from .._torch import (
    CompiledCall,
    DispatchMode,
    around_compiled_calls,
    before_module_calls,
    compiled_call_site,
    global_forward_hook,
    inner_call,
    tree_leaves,
    version,
)
from ..distributed import call_needs_other_ranks
from ..records import AttentionCall
from .backends import BACKENDS, backend_of_compiled_operator
from .call_sites import KnownSites, Layer, QuerySample, match_sites
from .errors import ChangesLargeData, Unmeasurable, failure_reason
from .listeners import (
    Frame,
    Listener,
    is_point_to_point,
    is_watched,
    listeners,
    observers,
    report,
    report_missed,
    thread,
    untracked,
)
from .mode_stack import current_origins, mode_off
from .replay import ReachableState, StopReplay, copy_kv_caches, replay, save_random_state
from .session import hooks, uncompiled
from .shared_setting import SharedSetting
from .tracing.origins import Origins


@contextmanager
def _around_compiled_call(call: CompiledCall) -> Iterator[None]:
    """Keep the hooks and the mode out of one compiled call, and measure it if anybody listens."""
    if uncompiled.users:  # somebody else needs it so, as a temperature does
        yield
        return
    watched = None
    if observers() and not thread.suspended:
        with _reporting_errors(), mode_off():
            watched = _WatchedCall(call)
    with hooks.paused(), mode_off(), nullcontext() if watched is None else watched.watching():
        yield
    if watched is not None:
        with _reporting_errors():
            watched.finish()


keep_compiled = SharedSetting(partial(around_compiled_calls, _around_compiled_call))


@contextmanager
def _reporting_errors() -> Iterator[None]:
    """Turn our own error into a warning, since the user's call must not fail for our sake."""
    try:
        yield
    except Exception as error:
        for listener in listeners:
            if listener.miss is not None:
                listener.miss("compiled code", failure_reason(error))


class _WatchedCall:
    """One call of compiled code on a sampled step."""

    def __init__(self, call: CompiledCall) -> None:
        self._call, self._frame = call, thread.frames[-1] if thread.frames else None
        self._owner, name = call.target()
        self._is_module_call = (
            self._owner is not None and name == "forward"
        )  # it is a module's call and no more
        # Set if the function is one kind of attention and no more, as a compiled flex_attention is.
        self._backend = next((one for one in BACKENDS if one.matches_compiled_function(name)), None)
        leaves = tree_leaves((call.args, call.kwargs))
        self._tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self._versions = list(map(version, self._tensors))
        self._leaves = leaves
        if self._is_module_call:  # what else it reaches is its own business
            modules = [m for m in (self._owner, *leaves) if isinstance(m, nn.Module)]
        else:
            modules = self._reach.instances(nn.Module)
        inner = {id(part) for module in modules for child in module.children() for part in child.modules()}
        self._modules = modules = [module for module in modules if id(module) not in inner]
        self._models = [model for model in modules if any(map(is_watched, model.modules()))]
        self._sharded = any(map(call_needs_other_ranks, self._models))

        place = None if self._frame is None else (id(self._frame.module), self._frame.calls)
        watchers = tuple(listener.modules for listener in observers())
        key = name, getattr(call.function, "__code__", None), tuple(map(id, modules)), place, watchers
        self._known: KnownSites = observers()[0].compiled_sites.setdefault(key, KnownSites())
        if (
            self._sharded and not self._is_module_call
        ):  # FSDP would not survive a forward pass that is cut short
            self._known.failure = "it is a function that calls a sharded model"
        elif (
            not self._is_module_call and self._reach.has_iterator()
        ):  # the training run would lose what it took
            self._known.failure = "it takes items from an iterator or a queue. Pass it its batch instead"
        # Only the run itself shows whether Dynamo picks a new graph, and by then it is too late to save.
        if self._backend is None and self._known.failure is None:
            self._save_for_replay()

        self._kernel_calls = Counter[Any]()
        self._measured: set[Layer] = set()
        self._unnamed: dict[Any, QuerySample] = {}  # by site, in the order of the calls

    @cached_property
    def _reach(self) -> ReachableState:
        """What the function and its arguments lead to. It is searched only if needed, and before the call."""
        return ReachableState(self._call.function, *self._leaves)

    def _save_for_replay(self) -> None:
        """Keep what a replay needs to begin where the real call does."""
        if self._sharded:  # one rank cannot decline a replay alone
            self._reach.protect_left_out_data(may_refuse=False)
        self._arguments = copy_kv_caches((self._call.args, self._call.kwargs))
        self._rewinds = save_random_state(), self._reach.save()

    def watching(self) -> AbstractContextManager[object]:
        """Return the context in which the compiled code shows its kernels."""
        # CUDA graphs would record our kernels with the model's, and then call no operator.
        is_invisible = (
            self._backend is not None or self._call.cuda_graphs or (self._is_module_call and not self._models)
        )
        return nullcontext() if is_invisible else DispatchMode(self._dispatch)

    def finish(self) -> None:
        """Measure what the compiled run did not show, or say why that cannot be done."""
        known, frame = self._known, self._frame
        if self._backend is not None:
            if frame is not None:
                origins = current_origins()
                with mode_off(), uncompiled:
                    self._backend.report_compiled_function(self._call, frame, origins)
            return
        new_sites = self._unnamed.keys() - known.sites.keys()
        needs_replay = (
            known.has_layer_without_site
            or new_sites
            or not known.replayed
            or (known.sites and not self._kernel_calls)
        )
        # Every rank must agree on a sharded replay, so only what is the same on all can call for one.
        ranks_agree = not self._sharded or not known.replayed or not known.sites
        if needs_replay and self._may_attend() and ranks_agree and known.failure is None:
            self._learn_by_replay()
        if needs_replay and (known.failure or not ranks_agree) and self._may_attend():
            self._report_unmeasured(known.failure or "it is sharded, and only partly in fused kernels")
        if frame is not None:
            frame.attended |= bool(self._measured)
            frame.calls = max([frame.calls, *(n + 1 for m, n in self._measured if m is frame.module)])

    def _may_attend(self) -> bool:
        """Return whether it may hold the model's attention, as an optimizer's step does not."""
        named = self._frame is not None and self._frame.has_attention_class_name
        if self._kernel_calls or self._tensors or self._is_module_call:
            return bool(self._kernel_calls or self._models or named)
        only_steps = "step" in self._reach.names and "backward" not in self._reach.names
        return bool(self._models or named) and not only_steps and not self._known.calls_no_module

    def _dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operator, operands, options = inner_call(func, args, kwargs)
        self._known.exchanges |= is_point_to_point(getattr(func, "__name__", ""))
        if (backend := backend_of_compiled_operator(operator)) is not None and observers():
            with _reporting_errors():  # now, since Inductor reuses its buffers
                self._at_kernel(partial(backend.read, backend.bind(operator, operands, options, Origins())))
        return func(*args, **kwargs)

    def _at_kernel(self, read: Callable[[], AttentionCall]) -> None:
        """Report a kernel's call under its site's layer. At a new site, keep a sample of its queries."""
        known = self._known
        places, modules = compiled_call_site()
        if self._sharded:  # one rank may recompile alone, and could not learn its new sites
            places = []
        known.codes |= {id(code): code for code, _ in places}
        where = tuple((id(code), offset) for code, offset in places), tuple(map(id, modules))
        self._kernel_calls[where] += 1
        site = where, self._kernel_calls[where]
        if (site_layer := known.sites.get(site)) is not None:
            self._report(site_layer[0], lambda: replace(read(), self_attention=site_layer[1]))
        elif known.failure is not None:  # the nearest module that we know of lends its name
            only = self._modules if len(self._modules) == 1 and self._frame is None else []
            around = [*only, *([self._frame.module] if self._frame else []), self._owner, *modules]
            module = next((m for m in reversed(around) if m is not None), None)
            if module is not None and is_watched(module):
                self._report(Layer(module, sum(layer.module is module for layer in self._measured)), read)
        else:
            self._unnamed[site] = QuerySample()
            with untracked(), suppress(Unmeasurable):  # the replay will say why
                self._unnamed[site] = QuerySample.of(read())

    def _report(self, layer: Layer, read: Callable[[], AttentionCall]) -> None:
        self._measured.add(layer)
        doubtful = self._known.exchanges and self._known.failure is not None  # no replay has told
        report(Frame(layer.module, calls=layer.calls, exchanged=doubtful), read)

    def _learn_by_replay(self) -> None:
        """Measure the layers that the compiled run did not, and learn which sites are theirs."""
        known = self._known
        known.replayed = True
        if list(map(version, self._tensors)) != self._versions:
            known.failure = "it changes its inputs in place"
            return
        if not self._sharded and self._reach.left_out_data_changed_length():
            known.failure = failure_reason(ChangesLargeData())
            return
        recorder = _ReplayRecorder(self._measured, expected_calls=max(self._kernel_calls.total(), 1))
        devices = {t.device for t in (*self._tensors, *(p for m in self._models for p in m.parameters()))}
        modules = [*self._modules, *([self._frame.module] if self._frame else [])]
        function, (args, kwargs) = self._call.function, self._arguments
        rewind_random, rewind_python = self._rewinds
        restore_random, restore_python, called = save_random_state(), self._reach.save(), list[nn.Module]()
        was_refused = False
        try:
            if not self._sharded:
                self._reach.protect_left_out_data(may_refuse=True)
            rewind_random()  # so that LayerDrop skips the same layers
            rewind_python()  # so that it takes the same batch
            with (
                uncompiled,
                replay(modules, devices, sharded=self._sharded, given=[function], listener=recorder.listener),
                nullcontext() if self._is_module_call else global_forward_hook(recorder.stop_when_done),
                before_module_calls(called.append),
            ):
                function(*args, **kwargs)
        except ChangesLargeData as error:
            known.failure, was_refused = failure_reason(error), True
            return
        except Exception as error:
            if self._is_module_call or not recorder.saw_all_calls:  # else it came after the forward pass
                known.failure = failure_reason(error)
                return
        finally:
            restore_python()
            restore_random()
            known.calls_no_module = not called and not recorder.calls and not was_refused
        found = recorder.found
        pairs = match_sites(list(self._unnamed.values()), [queries for _, queries, _ in found])
        for i, site in enumerate(self._unnamed):
            known.sites[site] = (found[pairs[i]][0], bool(found[pairs[i]][2])) if i in pairs else None
        known.has_layer_without_site = len(pairs) < len(found)
        self._measured |= {layer for layer, _, _ in found}

    def _report_unmeasured(self, why: str) -> None:
        """Name what was left unmeasured, as far as that can be told without running it."""
        if self._measured and not self._unnamed and not self._known.has_layer_without_site:
            return
        parts = [part for model in self._models for part in model.modules()]
        named = [part for part in parts if Frame(part).has_attention_class_name]
        done = {layer.module for layer in self._measured}
        for module in named or self._models or ([self._frame.module] if self._frame else []):
            if done.isdisjoint(module.modules()):
                report_missed(module, f"it is in compiled code that cannot be run a second time, as {why}")


class _ReplayRecorder:
    """Listens to a replay, and passes on to the real listeners the layers that are not ``measured`` yet."""

    def __init__(self, measured: set[Layer], *, expected_calls: int) -> None:
        self.found: list[tuple[Layer, QuerySample, bool | Tensor]] = []  # the last is ``self_attention``
        self.calls = 0
        self._measured, self._expected_calls = measured, expected_calls
        self._real, self._depth = list(listeners), len(thread.frames)
        # In the replay, a module goes by its id.
        self._modules = {str(id(m)): m for one in self._real for m in one.originals.values() if is_watched(m)}
        self._pending = {key for key, m in self._modules.items() if Frame(m).has_attention_class_name}

    @property
    def listener(self) -> Listener:
        """What the replay reports to."""
        names = {id(module): key for key, module in self._modules.items()}
        return Listener(
            frozenset(names), names, self._pass_on, self._pass_on, after_forward=self._after_forward
        )

    @property
    def saw_all_calls(self) -> bool:
        """Whether the replay has attended as often as the compiled run called a kernel."""
        return self.calls >= self._expected_calls

    def stop_when_done(self, module: nn.Module, *_: Any) -> None:
        """End the replay with the forward pass. What follows that may log, count or go backward."""
        self._pending.discard(str(id(module)))
        if len(thread.frames) == self._depth and self.saw_all_calls and not self._pending:
            raise StopReplay

    def _pass_on(self, key: str, call: AttentionCall | str) -> None:
        """Give the real listeners a call, or the reason why there is none."""
        module_id, _, number = key.partition("/")
        layer = Layer(self._modules[module_id], int(number or 1) - 1)
        self.calls += 1
        if layer in self._measured:
            return
        if isinstance(call, str):
            self.found.append((layer, QuerySample(), False))
        else:
            self.found.append((layer, QuerySample.of(call), call.self_attention))
        for listener in self._real:
            name = Frame(layer.module, calls=layer.calls).layer(listener)
            tell: Any = listener.miss if isinstance(call, str) else listener.observe
            if name is not None and tell is not None:
                tell(name, call)

    def _after_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for listener in self._real:
            if listener.after_forward is not None:
                listener.after_forward(module, args, kwargs)
