"""Interleaved timing. An arm is one of the variants compared, and each round runs every arm once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median, quantiles
from time import perf_counter

import torch

from .plan import Plan

_MAX_ROUNDS = 400


@dataclass(frozen=True)
class Measurement:
    """One line of the report: a single value, or the median of several with their quartiles."""

    case: str
    what: str
    unit: str
    value: float | None
    target: float | None = None  # at most
    quartiles: tuple[float, float] | None = None
    mean: float | None = None  # shows a rare slow step, which the median hides
    rounds: int | None = None


def summarise(
    case: str, what: str, unit: str, values: Sequence[float], *, target: float | None = None
) -> Measurement:
    """Reduce the rounds' values to their median, quartiles and mean."""
    low, _, high = quantiles(values, n=4, method="inclusive")
    return Measurement(case, what, unit, median(values), target, (low, high), fmean(values), len(values))


def ratios(times: Sequence[float], baseline: Sequence[float]) -> list[float]:
    return [time / base for time, base in zip(times, baseline, strict=True)]


def percent_more(times: Sequence[float], baseline: Sequence[float]) -> list[float]:
    return [100 * (ratio - 1) for ratio in ratios(times, baseline)]


def now(plan: Plan) -> float:
    """Return the time in seconds, once the device has finished its work."""
    if plan.device == "cuda":
        torch.cuda.synchronize()
    return perf_counter()


def schedule_arms(arms: Sequence[str], plan: Plan, *, share: float = 1.0) -> Iterator[tuple[str, bool]]:
    """Yield the arm that runs next, and whether it counts: the first round only warms up.

    Rounds go on for ``share`` of the plan's seconds. Their order changes, so that no arm always pays for what
    another left in the caches.
    """
    yield from ((arm, False) for arm in arms)
    end = perf_counter() + share * plan.seconds
    for done in range(_MAX_ROUNDS):
        if done >= plan.least_rounds and perf_counter() >= end:
            return
        first = done // 2 % len(arms)
        order = [*arms[first:], *arms[:first]]
        yield from ((arm, True) for arm in (order[::-1] if done % 2 else order))


def interleave(
    arms: Mapping[str, Callable[[], object]], plan: Plan, *, share: float = 1.0
) -> dict[str, list[float]]:
    """Time the arms in turn, and return each one's seconds in each round."""
    times: dict[str, list[float]] = {arm: [] for arm in arms}
    for arm, counts in schedule_arms(list(arms), plan, share=share):
        start = now(plan)
        arms[arm]()
        if counts:
            times[arm].append(now(plan) - start)
    return times
