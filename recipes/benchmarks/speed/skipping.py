"""What ``skip_bad_steps`` adds to a training step that is not sampled, with its batch held for a replay."""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from statistics import median

import torch
from torch import nn

import stabilizer

from ...data.tokens import NextToken
from .gpt2 import next_token_loss, step_cases
from .plan import Plan
from .timing import Measurement, interleave, now, percent_more, summarise


def measurements(plan: Plan) -> Iterator[Measurement]:
    for case, model, task in step_cases(plan):
        yield from _compare(case, model, task, plan)


class _Arm:
    """A copy of the model that takes training steps, and notes how long each takes apart from the model.

    For that, the model's own passes come before ``watch``, which has an empty backward pass in their place.
    If ``skips`` is None, it has no monitor.
    """

    def __init__(self, model: nn.Module, task: NextToken, plan: Plan, skips: bool | None) -> None:
        self._model, self._plan = copy.deepcopy(model), plan
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=3e-4, fused=True)
        self._batches = task.batches(torch.Generator(plan.device).manual_seed(0))
        self.seconds: list[float] = []
        self._monitor = None
        if skips is not None:
            self._monitor = monitor = stabilizer.AttentionMonitor(
                self._model,
                optimizer=self._optimizer,
                loss_fn=lambda batch: next_token_loss(self._model, *batch),
                every_n_steps=10**6,
                skip_bad_steps=skips,
            )
            with monitor.watch(0), torch.no_grad():
                next_token_loss(self._model, *next(self._batches))
            monitor.update(0)

    def __call__(self) -> None:
        monitor, batch, step = self._monitor, next(self._batches), len(self.seconds) + 1
        (loss := next_token_loss(self._model, *batch)).backward()
        start = now(self._plan)
        with monitor.watch(step, batch=batch) if monitor else nullcontext():
            loss.detach().requires_grad_().backward()
        self._optimizer.step()
        if monitor:
            monitor.update(step, loss=loss)
        self.seconds.append(now(self._plan) - start)
        self._optimizer.zero_grad()


def _compare(case: str, model: nn.Module, task: NextToken, plan: Plan) -> Iterator[Measurement]:
    options = {"plain": None, "default options": False, "skip_bad_steps": True}
    arms = {name: _Arm(model, task, plan, own) for name, own in options.items()}
    times = interleave(arms, plan)
    step, plain = median(times["plain"]), arms.pop("plain").seconds[1:]
    yield summarise(case, "plain step", "ms", [1000 * seconds for seconds in times["plain"]])
    for name, arm in arms.items():
        pairs = zip(arm.seconds[1:], plain, strict=True)
        yield summarise(case, name, "%", [100 * (own - other) / step for own, other in pairs], target=1.0)
        yield summarise(case, f"{name}, whole step", "%", percent_more(times[name], times["plain"]))
