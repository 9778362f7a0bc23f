"""Train one run in a plain loop: a family, with one fault, under one method."""

import math
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from statistics import fmean, pstdev
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stabilizer

from ...console import quiet_libraries
from ...hardware import cpu_settings
from ...setups import build_model
from .scenarios import (
    BAD_BATCHES,
    BIT_FLIPS,
    DATA_CHANGES,
    FAMILIES,
    LR_JUMPS,
    Batch,
    Scenario,
    spoiled,
    with_flipped_bit,
)

METHODS = {
    "skip": "skip_bad_steps",
    "nothing": "Nothing",
    "clip": "Gradient clipping at 1.0",
    "six_sigma": "Mean + 6 standard deviations of 128 steps",
    "oracle": "Leaving out exactly the bad steps",
}
RECOMMENDED: dict[str, Any] = {"limit_updates": True, "skip_bad_steps": True, "on_collapse": "rescue"}
# The monitor's options. Under its defaults it changes nothing.
_MONITORED = {"skip": {"skip_bad_steps": True}, "nothing": {}, "recommended": RECOMMENDED}


class Run(NamedTuple):
    family: str
    seed: int
    method: str
    scenario: Scenario


class SixSigmaRule:
    """Flags a loss or a gradient norm that is not finite, or is far above the last 128 finite ones."""

    def __init__(self) -> None:
        self._windows: list[deque[float]] = [deque(maxlen=128), deque(maxlen=128)]

    def is_bad(self, loss: float, norm: float) -> bool:
        if not math.isfinite(loss + norm):
            return True
        pairs = list(zip(self._windows, (loss, norm), strict=True))
        is_bad = any(len(seen) >= 10 and x > fmean(seen) + 6 * pstdev(seen) for seen, x in pairs)
        for seen, value in pairs:
            seen.append(value)
        return is_bad


@cpu_settings()
@quiet_libraries(show_warnings=False)
def train_run(run: Run) -> dict[str, Any]:
    """Return the held-out loss, the number of skipped steps, and the monitor's events with their causes."""
    family, (kind, _, length) = FAMILIES[run.family], run.scenario
    faulty, (lr,) = set(run.scenario.steps(family)), family.rates
    family = family if kind else replace(family, steps=family.steps - length)
    model = build_model(family.model, run.seed, reparam=False).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr, betas=(0.9, 0.95), weight_decay=0, fused=True)
    data, schedule = _Data(run, model), family.schedule(lr)

    def loss_of(batch: Batch) -> Tensor:
        output = model(batch.inputs)
        losses = F.cross_entropy(
            getattr(output, "logits", output).flatten(0, 1), batch.targets.flatten(), reduction="none"
        )
        return (losses.view_as(batch.targets).mean(1) * batch.weights).mean()

    monitor, rule, skipped = None, SixSigmaRule(), 0
    if run.method in _MONITORED:
        monitor = stabilizer.AttentionMonitor(
            model, optimizer=optimizer, loss_fn=loss_of, total_steps=family.steps, **_MONITORED[run.method]
        )
    for step in range(family.steps):
        is_faulty = step in faulty
        optimizer.param_groups[0]["lr"] = (
            lr * schedule(step) * (LR_JUMPS[kind][0] if is_faulty and kind in LR_JUMPS else 1)
        )
        batch = data.next_batch(is_faulty=is_faulty)
        with (
            monitor.watch(step, batch=batch) if monitor else nullcontext(),
            data.bit_flip(is_faulty=is_faulty),
        ):
            (loss := loss_of(batch)).backward()
        is_bad = run.method == "oracle" and is_faulty
        if run.method == "clip":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        elif run.method == "six_sigma":
            gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
            is_bad = rule.is_bad(loss.item(), nn.utils.get_total_norm(gradients).item())
        if not is_bad:
            optimizer.step()
        optimizer.zero_grad()
        skipped += is_bad
        if monitor:
            monitor.update(step, loss=loss)
        if not loss.isfinite() and not all(weight.isfinite().all() for weight in model.parameters()):
            break  # It stays so.
    events = []
    if monitor:
        monitor.close()
        events = [[event.step, event.kind, event.cause] for event in monitor.events]
        skipped = monitor.state_dict()["bad_steps"]["skipped"]
    with torch.no_grad():
        model.eval()
        return {"loss": loss_of(data.held_out()).item(), "skipped": skipped, "events": events}


class _Data:
    """A run's batches. A bad one comes between the good ones, so that every run has the same of those."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._family, self._kind, self._model = FAMILIES[run.family], run.scenario.kind, model
        task = self._family.task()
        self._good = task.batches(torch.Generator().manual_seed(run.seed))
        self._generator = torch.Generator().manual_seed(
            1000 * run.seed + len(run.scenario.start) + run.scenario.length
        )
        self._spare = task.batches(self._generator)
        self._token = int(next(self._spare)[0][0, 0])
        with torch.no_grad():
            output = model.eval()(next(self._spare)[0])
        self._classes = getattr(output, "logits", output).shape[-1]
        model.train()

    def next_batch(self, *, is_faulty: bool) -> Batch:
        inputs, targets = next(self._spare if is_faulty and self._kind in BAD_BATCHES else self._good)
        batch = Batch(inputs, targets, torch.ones(len(inputs)))
        return self._spoiled(batch) if is_faulty else batch

    def held_out(self) -> Batch:
        """After a change of data, it is of the new kind."""
        assert self._family.held_out is not None
        tokens = self._family.held_out()
        batch = Batch(tokens[:, :-1], tokens[:, 1:], torch.ones(len(tokens)))
        self._generator.manual_seed(0)
        return self._spoiled(batch) if self._kind in DATA_CHANGES else batch

    def bit_flip(self, *, is_faulty: bool) -> AbstractContextManager[object]:
        """Return a context in which one bit flips, in the output or the gradient of a random layer."""
        if not is_faulty or self._kind not in BIT_FLIPS:
            return nullcontext()
        layers: list[Any] = [one for one in self._model.modules() if "Norm" in type(one).__name__]
        layer = layers[torch.randint(len(layers), (), generator=self._generator)]
        flip: AbstractContextManager[object]
        if self._kind == "flipped gradient bit":
            flip = layer.weight.register_hook(lambda gradient: with_flipped_bit(gradient, self._generator))
        else:
            flip = layer.register_forward_hook(lambda *call: with_flipped_bit(call[-1], self._generator))
        return flip

    def _spoiled(self, batch: Batch) -> Batch:
        return spoiled(batch, self._kind, classes=self._classes, token=self._token, generator=self._generator)
