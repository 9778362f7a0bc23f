"""What ``EntropyCallback`` adds to a Lightning step, TensorBoard logging included.

One model trains in one Trainer, and the callback is put in and taken out between steps. One percent is less
than whole steps vary, so on a CPU the monitor's own share is timed too: a stopwatch runs while the model
computes (forward operations, backward, optimizer), and what is left of the step is compared.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import lightning
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import stabilizer

from ...data.tokens import NextToken, python_manual
from ...model import GPT, Architecture, Attention
from ...runner import train
from .plan import Plan
from .timing import Measurement, now, percent_more, schedule_arms, summarise

_NEVER = 10**9


def measurements(plan: Plan) -> Iterator[Measurement]:
    short, long = plan.train_lengths
    yield from _case(plan, plan.layers, short, peer=True, share=2.0)
    yield from _case(plan, plan.layers, long, peer=True, share=2.5)
    yield from _case(plan, 10 * plan.layers, short, peer=False, share=1.5)
    yield from _case(plan, plan.layers, 10 * short, peer=False, share=1.5)


def _case(plan: Plan, layers: int, length: int, *, peer: bool, share: float) -> Iterator[Measurement]:
    torch.manual_seed(0)
    arch = plan.architecture(layers=layers)
    model = GPT(arch, length=length)
    for block in model.blocks:
        block.attn = SwitchedAttention(arch)
    arms = ["plain", "sampled", "unsampled", *(["eager"] if peer else [])]
    timer = StepTimer(plan, schedule_arms(arms, plan, share=share))
    with TemporaryDirectory() as folder:
        task = NextToken(python_manual(), length=length, batch_size=plan.sequences)
        train(model, task, lr=3e-4, steps=_NEVER, seed=0, callbacks=timer.callbacks, logdir=Path(folder))
    sample = timer.monitors["sampled"].latest
    if sample is None or len(sample.layer_means("entropy")) != layers:
        raise RuntimeError("The callback did not measure every layer, so its time would mean nothing.")

    case = f"{layers} layer{'s' * (layers > 1)}, {length:,} tokens"
    whole, rest = timer.whole, timer.rest
    plain = whole["plain"]
    every = inspect.signature(stabilizer.EntropyCallback).parameters["every_n_steps"].default
    yield summarise(case, "step with no callback", "ms", [1000 * seconds for seconds in plain])
    views = {"whole steps": {arm: percent_more(whole[arm], plain) for arm in arms}}
    if plan.device == "cpu":  # a GPU works while Python goes on, so there the stopwatch tells nothing
        views["own share"] = {
            arm: [
                100 * (own - usual) / step
                for own, usual, step in zip(rest[arm], rest["plain"], plain, strict=True)
            ]
            for arm in arms
        }
    for view, added in views.items():
        pairs = zip(added["sampled"], added["unsampled"], strict=True)
        defaults = [(sampled + (every - 1) * unsampled) / every for sampled, unsampled in pairs]
        yield summarise(case, f"defaults, {view}", "%", defaults, target=1.0)
        yield summarise(case, f"every step, {view}", "%", added["sampled"], target=5.0)
    if peer:
        yield summarise(case, "eager attention weights, every step", "%", views["whole steps"]["eager"])


class SwitchedAttention(Attention):
    """With ``eager``, the usual way to entropy: build the weights, as ``output_attentions`` does."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch, causal=True)
        self.eager = False
        self.entropy: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if not self.eager:
            return super().forward(x)
        q, k, v = self.project(x)
        future = torch.full((x.shape[1], x.shape[1]), -math.inf, dtype=q.dtype, device=x.device).triu_(1)
        weights = (q * q.shape[-1] ** -0.5 @ k.mT + future).softmax(-1)
        self.entropy = torch.special.entr(weights.detach()).sum(-1).mean((0, 2))
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Stopwatch(TorchFunctionMode, lightning.Callback):
    """Adds up the model's own time. As the first callback, it stops before the monitor's hooks run."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = self._started = 0.0

    def start(self) -> None:
        self._started = perf_counter()

    def stop(self, *_: Any) -> None:
        self.seconds += perf_counter() - self._started

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        ours = torch.is_grad_enabled()  # the monitor computes without gradients
        self.start()
        result = func(*args, **(kwargs or {}))
        if ours:
            self.stop()
        return result

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        trainer.optimizers[0].register_step_post_hook(self.stop)

    def on_after_backward(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self.stop()


class StepTimer(lightning.Callback):
    """The last callback: it times each step, and sets the Trainer up for the next arm."""

    def __init__(self, plan: Plan, schedule: Iterator[tuple[str, bool]]) -> None:
        self.monitors = {
            "sampled": stabilizer.EntropyCallback(1),
            "unsampled": stabilizer.EntropyCallback(_NEVER),
        }
        self.whole: dict[str, list[float]] = defaultdict(list)  # seconds of each step, by arm
        self.rest: dict[str, list[float]] = defaultdict(list)  # the same, less the model's own
        self._plan, self._schedule, self._stopwatch, self._forward = plan, schedule, Stopwatch(), ExitStack()
        self.callbacks: list[lightning.Callback] = [self._stopwatch, *self.monitors.values(), self]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._next(trainer, pl_module)

    def on_train_batch_start(self, *_: Any) -> None:
        if self._plan.device == "cpu":
            self._forward.enter_context(self._stopwatch)

    def on_before_backward(self, *_: Any) -> None:
        self._forward.close()
        self._stopwatch.start()

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._stopwatch.start()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if self._counts:
            seconds = now(self._plan) - self._began
            self.whole[self._arm].append(seconds)
            self.rest[self._arm].append(seconds - self._stopwatch.seconds)
        self._next(trainer, pl_module)

    def on_exception(self, *_: Any) -> None:
        self._forward.close()

    def _next(self, trainer: Any, pl_module: Any) -> None:
        turn = next(self._schedule, None)
        if turn is None:
            trainer.callbacks, trainer.should_stop = list(self.callbacks), True
            return
        self._arm, self._counts = turn
        monitor = [self.monitors[self._arm]] if self._arm in self.monitors else []
        trainer.callbacks = [self._stopwatch, *monitor, self]
        for block in pl_module.model.blocks:
            block.attn.eager = self._arm == "eager"
        self._stopwatch.seconds, self._began = 0.0, now(self._plan)
