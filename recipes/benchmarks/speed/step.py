"""What each option adds to whole training steps. On a GPU they are those of a compiled GPT-2 small in bf16.

A round is as many steps as lie between two samples, and the clock waits for the device only at its end. So
the host runs ahead as it does in training, and every wait that the library adds costs what it would there.
"""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

import torch

import stabilizer
from stabilizer.remedies.host_memory import QueuedCopy

from ...console import quiet_libraries
from .exact import peak_bytes
from .gpt2 import Case, compiled_gpt2, next_token_loss, step_cases
from .plan import Plan
from .timing import Measurement, interleave, now, percent_more, summarise

_STEPS = 10  # of a round
_BATCHES = 2  # of a step
_FIRST_STEP = 10_000  # as late in a run, where snapshots are rare
_SNAPSHOTS = 4  # of which the first allocates its memory
_LR = 1e-4


class _Setting(NamedTuple):
    options: dict[str, Any] | None = None  # of the monitor, if there is one
    reparam: bool = False
    fused: bool = True


_SETTINGS = {
    "plain": _Setting(),
    "the monitor": _Setting({}),
    "limit_updates": _Setting({"limit_updates": True}),
    "skip_bad_steps": _Setting({"skip_bad_steps": True}),
    "both, and rescue": _Setting({"limit_updates": True, "skip_bad_steps": True, "on_collapse": "rescue"}),
    "qk_clip": _Setting({"qk_clip": 100.0}),
    "σReparam in the optimizer, no monitor": _Setting(reparam=True),
    "plain, not fused": _Setting(fused=False),
    "skip_bad_steps, not fused": _Setting({"skip_bad_steps": True}, fused=False),
}


def measurements(plan: Plan) -> Iterator[Measurement]:
    is_large = plan.device == "cuda" and plan.seconds
    case = compiled_gpt2(plan) if is_large else (*next(step_cases(plan)), next_token_loss)
    name = f"{case[0]}, {_BATCHES} batches"
    with quiet_libraries(show_warnings=True):
        arms = {arm: _Arm(setting, case, plan) for arm, setting in _SETTINGS.items()}
        times = interleave(arms, replace(plan, seconds=0))
    for arm, setting in _SETTINGS.items():
        plain = "plain" if setting.fused else "plain, not fused"
        if arm == plain:
            yield summarise(name, arm, "ms", [1000 * seconds / _STEPS for seconds in times[arm]])
            continue
        arms[arm].check(arm)
        yield summarise(name, arm, "%", percent_more(times[arm], times[plain]))
        if plan.device == "cuda":
            yield Measurement(name, f"{arm}, peak memory", "MB", (arms[arm].peak - arms[plain].peak) / 1e6)
    yield from _snapshots(name, arms["plain"], plan)


class _Arm:
    """A copy of the model that trains under one setting."""

    def __init__(self, setting: _Setting, case: Case, plan: Plan) -> None:
        _, model, task, self._loss = case
        self.model, self._step, self._is_on_gpu = copy.deepcopy(model), _FIRST_STEP, plan.device == "cuda"
        self.optimizer = torch.optim.AdamW(self.model.parameters(), _LR, fused=setting.fused or None)
        self.peak = 0  # bytes on a GPU in the latest round, beyond those at its start
        self._batches = task.batches(torch.Generator(plan.device).manual_seed(0))
        self._monitor = None
        if setting.reparam:
            stabilizer.sigma_reparam(self.model, optimizer=self.optimizer, gamma=1.0)
        if setting.options is not None:
            self._monitor = stabilizer.AttentionMonitor(
                self.model,
                optimizer=self.optimizer,
                loss_fn=lambda batch: self._loss(self.model, *batch),
                every_n_steps=_STEPS,
                **setting.options,
            )

    def __call__(self) -> None:
        if self._is_on_gpu:
            self.peak = peak_bytes(self._train, "cuda")
        else:
            self._train()

    def check(self, name: str) -> None:
        if self._monitor is None:
            return
        sample = self._monitor.latest
        if sample is None or not 0 < len(sample.layer_means("entropy")) == len(sample.layers):
            raise RuntimeError(f"Not every layer was measured under {name}, so its time means nothing.")

    def _train(self) -> None:
        for step in range(self._step, self._step + _STEPS):
            for batch in islice(self._batches, _BATCHES):
                with self._monitor.watch(step, batch=batch) if self._monitor else nullcontext():
                    (loss := self._loss(self.model, *batch)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            if self._monitor:
                self._monitor.update(step, loss=loss)
        self._step += _STEPS


def _snapshots(name: str, arm: _Arm, plan: Plan) -> Iterator[Measurement]:
    """Time a rescue's copy of the weights and the optimizer's state into host memory."""
    state, host, whole = {"model": arm.model.state_dict(), "optimizer": arm.optimizer.state_dict()}, [], []
    for _ in range(_SNAPSHOTS):
        start = now(plan)
        QueuedCopy(state)
        host.append(1000 * (perf_counter() - start))
        whole.append(1000 * (now(plan) - start))
    yield Measurement(name, "the first snapshot", "ms", whole[0])
    yield summarise(name, "a later snapshot, until the host goes on", "ms", host[1:])
    yield summarise(name, "a later snapshot, until it is complete", "ms", whole[1:])
