"""What a loss curve shows by itself, with a gradient norm if there is one: spikes, divergence and NaN."""

import math
from itertools import groupby, pairwise
from statistics import median, median_low
from typing import NamedTuple

from ..detect import GradientNormWatch, SpikeFinder, format_number, streak_event, thresholds
from ..records import Event, StepReading
from .segments import Series

_WINDOWS = 50  # into which a long curve is cut
_LEAST_POINTS = 3  # in a window, and in a streak of NaN


class Divergence(NamedTuple):
    """A loss that ends clearly above its best. Each loss is the median of a window."""

    best_step: int
    best: float
    onset: int  # the step from which it stayed higher
    last: float
    norm_growth: float | None  # of the gradient norm, from the best window to the last


def find_doubts(loss: Series) -> list[str]:
    """List why a curve without an alarm may yet be that of a ruined run."""
    finder = _finder(loss)
    for step, value in loss.items():
        finder.add(StepReading(step, value))
    if loss and not math.isfinite(loss[max(loss)]):
        return ["The last loss is not finite."]
    return ["The log ends during a spike of the loss."] if finder.streak and finder.streak.is_clear else []


def find_spikes(loss: Series, norm: Series) -> list[Event]:
    """Judge each logged point as the monitor judges each step."""
    finder = _finder(loss)
    watch, streaks = GradientNormWatch(), []
    for step, value in loss.items():
        is_high, usual = watch.judge(own := norm.get(step, math.nan))
        streaks.append(finder.add(StepReading(step, value, high_norm=is_high, norm=own, usual_norm=usual)))
    return [streak_event(one) for one in (*streaks, finder.end_streak()) if one and one.has_high_loss]


def find_alarm(loss: Series, norm: Series, rates: Series) -> list[Event]:
    """Return the alarm in which the curve ends, if it does."""
    for name, series in (("loss", loss), ("gradient norm", norm)):
        if (step := _non_finite_since(series)) is not None:
            return [
                Event(step, "non_finite", (), f"Step {step}: the {name} is NaN or infinite from here on.")
            ]
    if (found := find_divergence(loss, norm, rates)) is None:
        return []
    message = (
        f"Step {found.onset}: the loss rises from here on. It was {format_number(found.best)} around step "
        f"{found.best_step}, and ends at {format_number(found.last)}."
    )
    if found.norm_growth is not None:
        message += f" The gradient norm ends at {found.norm_growth:.2g} times what it was then."
    return [Event(found.onset, "diverged", (), message)]


def find_divergence(loss: Series, norm: Series, rates: Series) -> Divergence | None:
    """Compare the last window with the best. The last few points alone count if they are far higher."""
    points = [(step, value) for step, value in loss.items() if math.isfinite(value)]
    size = max(len(points) // _WINDOWS, min(len(points) // 6, 10), _LEAST_POINTS)
    windows = [dict(points[end - size : end]) for end in range(len(points), size - 1, -size)][::-1]
    if len(windows) < 2:
        return None
    medians = [median(window.values()) for window in windows]
    best = min(range(len(windows)), key=medians.__getitem__)
    nearby = [value for window in windows[max(best - 1, 0) : best + 2] for value in window.values()]
    noise = median(abs(b - a) for a, b in pairwise(nearby))
    least, first = thresholds.MIN_RISE_NATS, points[0][1]
    # Less counts for a loss that has fallen towards 0. That of reinforcement learning drifts around it.
    if min(value for _, value in points) > 0 and medians[best] < thresholds.PROGRESS_SHARE * medians[0]:
        least = min(least, thresholds.MIN_RELATIVE_RISE * first)
    # A warm restart raises the loss a little, by design.
    peak = max((lr for step, lr in rates.items() if step <= max(windows[best])), default=0)
    has_restarted = 2 * _median_in(rates, windows[best]) < _median_in(rates, windows[-1]) <= peak
    ends = (windows[-1], thresholds.ENDS_DIVERGED_RISE), (dict(points[-5:]), thresholds.OUTLIER_RELATIVE_RISE)
    for end, share in ends[has_restarted:]:
        error = noise * math.sqrt(1 / len(end) + 1 / size)
        limit = max(share * abs(medians[best]), least, thresholds.ENDS_DIVERGED_OVER_NOISE * error)
        if (last := median(end.values())) - medians[best] > limit:
            before = max(i for i, value in enumerate(medians) if value - medians[best] <= limit / 2)
            later = [(step, x) for step, x in points if step >= min(windows[before])]
            onset = _start_of_rise(later[: 2 * size], medians[best] + limit / 2)
            growth = _median_in(norm, end) / (_median_in(norm, windows[best]) or math.nan)
            known_growth = growth if math.isfinite(growth) else None
            return Divergence(median_low(windows[best]), medians[best], onset, last, known_growth)
    return None


def _finder(loss: Series) -> SpikeFinder:
    return SpikeFinder(median_low([later - step for step, later in pairwise(loss)] or [1]))


def _start_of_rise(points: list[tuple[int, float]], limit: float) -> int:
    """Return the step that best parts the points below a limit from the later ones above it."""
    best, balance, step = 0, 0, points[-1][0]
    for own_step, value in reversed(points):
        balance += 1 if value > limit else -1
        if balance > best:
            best, step = balance, own_step
    return step


def _median_in(series: Series, window: Series) -> float:
    first, last = min(window), max(window)
    return median(
        [x for step, x in series.items() if first <= step <= last and math.isfinite(x)] or [math.nan]
    )


def _non_finite_since(series: Series) -> int | None:
    """Return where a last streak of NaN begins. Among many, as in a table's gaps, it must stand out."""
    runs = [
        (is_finite, list(steps)) for is_finite, steps in groupby(series, lambda s: math.isfinite(series[s]))
    ]
    if not runs or runs[-1][0]:
        return None
    gaps = [len(steps) for is_finite, steps in runs[:-1] if not is_finite]
    earlier = max(gaps) if len(gaps) >= _LEAST_POINTS else 0
    return runs[-1][1][0] if len(runs[-1][1]) >= _LEAST_POINTS + 2 * earlier else None
