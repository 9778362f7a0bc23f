"""What ``limit_updates`` adds to a training step in which it scales every weight's step."""

import copy
from collections.abc import Iterator
from statistics import median

import torch
from torch import nn

from stabilizer._torch import tree_leaves
from stabilizer.update_limit import UpdateLimiter

from ...data.tokens import NextToken
from .exact import peak_bytes
from .gpt2 import next_token_loss, step_cases
from .plan import Plan
from .timing import Measurement, interleave, now, percent_more, summarise

_TOO_HIGH_LR = 0.05


def measurements(plan: Plan) -> Iterator[Measurement]:
    for case, model, task in step_cases(plan):
        yield from _compare(case, model, task, plan)


class _Arm:
    """A copy of the model that takes training steps, and notes how long each spends in the optimizer."""

    def __init__(self, model: nn.Module, task: NextToken, plan: Plan) -> None:
        self.model, self._plan = copy.deepcopy(model), plan
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, fused=True)
        self._batches = task.batches(torch.Generator(plan.device).manual_seed(0))
        self.optimizer_seconds: list[float] = []

    def limit(self, *, is_fine_tuning: bool) -> "_Arm":
        self.optimizer.param_groups[0]["lr"] = _TOO_HIGH_LR
        limiter = UpdateLimiter(True, self.model, [self.optimizer])
        limiter.start(is_fine_tuning=is_fine_tuning)
        limiter.attach()
        return self

    def __call__(self) -> None:
        next_token_loss(self.model, *next(self._batches)).backward()
        start = now(self._plan)
        self.optimizer.step()
        self.optimizer_seconds.append(now(self._plan) - start)
        self.optimizer.zero_grad()

    def peak_bytes(self) -> int:
        lasting = tree_leaves([list(self.model.parameters()), list(self.optimizer.state.values())])
        return sum(tensor.nbytes for tensor in lasting) + peak_bytes(self, self._plan.device)


def _compare(case: str, model: nn.Module, task: NextToken, plan: Plan) -> Iterator[Measurement]:
    """Whole steps vary by more than the limit costs, so its time is also taken from the optimizer's alone."""
    plain, new, pretrained = (_Arm(model, task, plan) for _ in range(3))
    arms = {"new model": new.limit(is_fine_tuning=False), "fine-tune": pretrained.limit(is_fine_tuning=True)}
    times = interleave({"plain": plain, **arms}, plan)
    step, plain_seconds = median(times["plain"]), plain.optimizer_seconds[1:]
    yield summarise(case, "plain step", "ms", [1000 * seconds for seconds in times["plain"]])
    plain_peak = plain.peak_bytes()
    for name, arm in arms.items():
        pairs = zip(arm.optimizer_seconds[1:], plain_seconds, strict=True)
        yield summarise(case, name, "%", [100 * (own - other) / step for own, other in pairs], target=3.0)
        yield summarise(case, f"{name}, whole step", "%", percent_more(times[name], times["plain"]))
        yield Measurement(case, f"{name}, peak memory", "%", 100 * (arm.peak_bytes() / plain_peak - 1), 5.0)
