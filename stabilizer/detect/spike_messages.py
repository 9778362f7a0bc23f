"""The event for a streak of bad steps: what was out of line, why, and what to do."""

from ..records import Event
from .messages import format_number
from .spikes import Streak
from .thresholds import MIN_RELATIVE_RISE

_CAUSES = {
    "data": "The data is at fault",
    "weights": "The weights are at fault, and not this batch",
    "not_reproducible": "It does not repeat",
}
_ADVICE = {
    "weights": "Unless the loss function has changed, check the learning rate and the batches just before.",
    "not_reproducible": "Check the hardware, and any code whose result depends on more than the batch.",
}


def streak_event(streak: Streak, *, skips_outliers: bool = False, goes_on: bool = False) -> Event:
    """Word a streak that has ended, or one that ``goes_on``."""
    steps = (
        f"Step {streak.first}" if streak.first == streak.last else f"Steps {streak.first} to {streak.last}"
    )
    what, sentences = " and ".join(_facts(streak)), []
    if not streak.skipped:
        sentences.append(f"{steps}: {what}.")
    elif streak.skipped < streak.last - streak.first + 1:
        sentences.append(f"{steps}: {what}, and {streak.skipped} of these steps had to be skipped.")
    elif streak.first == streak.last:
        sentences.append(f"{steps} was skipped, as {what}.")
    else:
        sentences.append(f"{steps} were skipped, as {what}.")
    if goes_on:
        sentences.append(
            "That goes on, so the run is learning nothing." if streak.skipped else "It has not ended yet."
        )
    elif streak.is_lasting:
        sentences.append("It has lasted, so it now counts as the usual level.")
    if (finding := streak.finding) is not None:
        if finding.evidence:
            verdict = _CAUSES.get(finding.cause or "", "The cause is not known")
            sentences.append(f"{verdict}: {finding.evidence}.")
        sentences += [finding.place, finding.path and f"The batch is saved as {finding.path}."]
    if streak.cause == "data" and not streak.is_lasting:
        sentences.append("Check that data.")
        if not skips_outliers and not streak.skipped:
            sentences.append("skip_bad_steps=True leaves such steps out.")
    sentences.append(_ADVICE.get(streak.cause or "", ""))
    kind = "skipped" if streak.skipped else "spike"
    return Event(streak.first, kind, (), " ".join(filter(None, sentences)), streak.cause)


def _facts(streak: Streak) -> list[str]:
    facts = []
    # A loop may report the loss of only one of a step's batches, which need not be the bad one.
    usual = streak.usual_loss or 0
    shows_rise = streak.highest_loss is not None and streak.highest_loss > usual + MIN_RELATIVE_RISE * abs(
        usual
    )
    if streak.has_high_loss and streak.highest_loss is not None and shows_rise:
        facts.append(_rise("the loss", streak.usual_loss, streak.highest_loss))
    if streak.highest_norm is not None:
        facts.append(_rise("the gradient norm", streak.usual_norm, streak.highest_norm))
    if streak.had_non_finite:
        facts.append("the gradient was NaN or infinite")
    return facts or ["the loss was far out of line"]


def _rise(name: str, usual: float | None, highest: float) -> str:
    start = "" if usual is None else f" from {format_number(usual)}"
    return f"{name} rose{start} to {format_number(highest)}"
