"""One model's measured entropies against its own attention maps.

The reference shares nothing with the library's capture. It runs the model unwatched and takes the weights
from PyTorch's softmax kernel, below the dispatcher, with fused attention sent down its unfused path. The
number of heads is the one that the module declares, and padding is known from the input.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import stabilizer
from stabilizer._torch import tree_leaves

from .building import TOKENS, Candidate, candidates

TOLERANCE = 1e-4  # nats
CHECKS = ("maps", "maps, with padding", "heads")  # the strongest first
_REAL = torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - 7]])
_EVERY = torch.ones_like(_REAL)  # counts padded queries too
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads", "nhead", "num_attn_heads")

Result = dict[str, Any]
Inputs = dict[str, Tensor]
Map = tuple[Tensor, Tensor]  # weights, and where their logits were masked; both with the keys last


def check(name: str, *, on_stage: Callable[[str], None] = lambda _: None) -> Result:
    """Return the verdict on an architecture.

    Before each stage, ``on_stage`` is called with the verdict that a crash or a hang would mean from then on.
    """
    result: Result | None = None
    for candidate in candidates(name):
        on_stage("not built")
        try:
            model = candidate.build("eager")
            inputs = _first_that_runs(model, candidate.inputs(model))
        except Exception as error:
            result = result or {"verdict": "not built", "reason": one_line(error)}
            continue
        result = _check_candidate(candidate, model, inputs, on_stage)
        # Fewer layers may have lost the only ones with attention.
        if result["verdict"] != "no attention" or name.startswith("timm/"):
            break
    assert result is not None
    return result


def one_line(error: BaseException) -> str:
    """Describe an error in one line, without the paths of this machine."""
    return re.sub(r"(/[\w.-]+){3,}", "...", " ".join(f"{type(error).__name__}: {error}".split()))[:160]


def _run(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    torch.manual_seed(0)
    with torch.no_grad():
        return [leaf for leaf in tree_leaves(model(**inputs)) if isinstance(leaf, Tensor)]


def _first_that_runs(model: nn.Module, guesses: Iterator[Inputs]) -> Inputs:
    errors = []
    for inputs in guesses:
        try:
            _run(model, inputs)
            return inputs
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _check_candidate(
    candidate: Candidate, eager: nn.Module, inputs: Inputs, on_stage: Callable[[str], None]
) -> Result:
    batches = {"": inputs}
    if "input_ids" in inputs and inputs.keys() <= {"input_ids", "decoder_input_ids"}:
        batches[", padded"] = inputs | {"attention_mask": _REAL.long()}
    runs, findings = [], []
    for attention in "eager", "default":
        for suffix, batch in batches.items():
            on_stage("not built")
            try:
                if not suffix:
                    model = eager if attention == "eager" else candidate.build(attention)
                own, plain = _ReferenceMaps(model, batch), _run(model, batch)
            except Exception:  # the model's own failure, with nothing of the library involved
                break
            on_stage("wrong")
            runs.append(attention + suffix)
            findings += compare(model, batch, own, plain)
        if not findings:
            break
    if not runs:
        return {"verdict": "not built", "reason": "its own maps could not be recorded"}
    kinds = {kind for kind, _ in findings}
    verdict = next((kind for kind in ("wrong", "declined") if kind in kinds), "right")
    result: Result = {"verdict": verdict if findings else "no attention", "inputs": [*inputs], "runs": runs}
    if checks := kinds & {*CHECKS}:
        result["check"] = max(checks, key=CHECKS.index)
    if verdict != "right":
        result["reason"] = next(reason for kind, reason in findings if kind == verdict)
    return result


class _ReferenceMaps(TorchDispatchMode):
    """The output of every softmax in one run, by module, then by call of the module."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.calls: dict[str, list[list[Map]]] = defaultdict(list)
        self._running: list[list[Map]] = []
        with ExitStack() as stack:
            for name, module in model.named_modules():
                if not isinstance(module, (nn.Softmax, nn.Sequential)) or module is model:
                    stack.enter_context(module.register_forward_pre_hook(lambda *_, n=name: self._enter(n)))
                    stack.enter_context(module.register_forward_hook(self._leave))
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            with sdpa_kernel(SDPBackend.MATH), self:
                _run(model, inputs)

    def _enter(self, name: str) -> None:
        self._running.append([])
        self.calls[name].append(self._running[-1])

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("_softmax.default", "_safe_softmax.default") and result.ndim > 2:
            self._running[-1].append(
                (result.movedim(args[1], -1).clone(), args[0].movedim(args[1], -1) < -9000)
            )
        return result


def compare(
    model: nn.Module, inputs: Inputs, own: _ReferenceMaps, plain: list[Tensor]
) -> list[tuple[str, str]]:
    """For each layer the strongest of the ``CHECKS`` that it passed, else "declined" or "wrong" and why."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with stabilizer.measure(model) as layers:
                watched = _run(model, inputs)
        torch.testing.assert_close(watched, plain, atol=0, rtol=0, equal_nan=True)
    except Exception as error:
        return [("wrong", f"measuring changed the run: {one_line(error)}")]
    reasons = [m[1] for w in caught if (m := re.search(r"cannot measure .*?: (.*?)\. ", str(w.message)))]
    findings = [("declined", reason) for reason in reasons]
    modules = dict(model.named_modules())
    for layer, stats in layers.items():
        name = layer.partition("/")[0]
        if stats.entropy is not None:
            heads = _declared_heads(modules, name)
            if len(stats.entropy) == 1 and sum(other.partition("/")[0] == name for other in layers) == heads:
                heads = 1  # the module runs its heads one after another
            kind, why = _check_layer(stats.entropy, heads, own.calls[name], "attention_mask" in inputs)
            findings.append((kind, f"{layer}: {why}"))
        elif not reasons:
            findings.append(("wrong", f"{layer}: no entropy, and no reason"))
    for name, calls in own.calls.items():
        reported = any(
            all(map(str.__eq__, name.split("."), layer.split("."))) or not layer for layer in layers
        )
        if any(calls) and not reported and _own_heads(modules[name]):
            findings.append(("wrong", f"{name}: has heads and a softmax, and was passed over in silence"))
    return findings


def _check_layer(entropy: Tensor, heads: int | None, calls: list[list[Map]], padded: bool) -> tuple[str, str]:
    """Return the strongest check that a layer's entropy [heads] passes, or "wrong" and why."""
    if heads is not None and len(entropy) != heads:
        return "wrong", f"{len(entropy)} heads, not {heads}"
    error = _error(entropy, heads, calls, _REAL if padded else None)
    if error is None:
        return ("heads", "") if heads is not None else ("wrong", "the model has nothing to confirm it by")
    if error <= TOLERANCE:
        return "maps", ""
    if (error_over_all := _error(entropy, heads, calls, _EVERY)) is not None:
        error = min(error, error_over_all)
    return ("maps, with padding", "") if error <= TOLERANCE else ("wrong", f"entropy is off by {error:.2g}")


def _error(entropy: Tensor, heads: int | None, calls: list[list[Map]], real: Tensor | None) -> float | None:
    """How far the worst head is from the module's nearest softmax. None if none can be compared."""
    errors = []
    for maps in zip(*filter(None, calls), strict=False):  # the nth softmax of each call
        rows = [_row_entropies(weights, masked, heads, real) for weights, masked in maps]
        if all(row is not None and len(row) == len(entropy) for row in rows):
            expected = torch.cat([row for row in rows if row is not None], 1).mean(1)
            same = (entropy - expected).where(~(entropy.isnan() & expected.isnan()), 0)
            errors.append(float(same.abs().max().nan_to_num(torch.inf)))
    return min(errors, default=None)


def _row_entropies(weights: Tensor, masked: Tensor, heads: int | None, real: Tensor | None) -> Tensor | None:
    """[heads, real queries], or None if the map's shape does not tell its heads or its padding."""
    heads = heads or (weights.shape[1] if weights.ndim == 4 else 1)
    places = [n for n in (weights.ndim - 3, *range(1, weights.ndim - 1)) if n and weights.shape[n] == heads]
    if weights.ndim > 4 and len({*places}) > 1:
        return None  # as many windows as heads
    if places:
        weights, masked = (x.movedim(places[0], 0) for x in (weights, masked))
    elif len(weights) % heads == 0:
        weights, masked = (x.unflatten(0, (-1, heads)).transpose(0, 1) for x in (weights, masked))
    else:
        return None
    entropy, masked = torch.special.entr(weights).sum(-1).double(), masked.all(0)
    counted = ~masked.all(-1)
    if real is _EVERY:
        return entropy[:, counted]
    if real is not None and counted.shape == real.shape and weights.shape[-1] >= TOKENS:
        if not weights[:, 1, :, :TOKENS][:, _REAL[1]][..., ~_REAL[1]].any():  # the model obeys the padding
            counted &= real
    elif real is not None and counted.all() and masked.all(-2).any() and weights.shape[-1] != TOKENS:
        return None  # the model has regrouped its tokens
    elif real is None and masked.shape[-1] == masked.shape[-2] and (masked == masked[..., :1, :]).all():
        counted &= ~masked[..., 0, :]  # padding of the model's own
    return entropy[:, counted]


def _own_heads(holder: Any) -> int | None:
    return next((n for name in _HEAD_COUNTS if type(n := getattr(holder, name, None)) is int), None)


def _declared_heads(modules: dict[str, nn.Module], name: str) -> int | None:
    module, parent = modules[name], modules[name.rpartition(".")[0]]
    return _own_heads(module) or _own_heads(getattr(module, "config", None)) or _own_heads(parent)
