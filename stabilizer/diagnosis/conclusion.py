"""How every verdict ends: the likely cause, and the next step. Only a replay's cause is more than likely."""

from typing import NamedTuple

from ..records import ALARMS, SUGGESTED_LR_CUT, Event
from .incidents import Incident
from .loss_curve import find_divergence
from .runs import RunLog

_LR_JUMP = 2  # times the highest learning rate before, outside the warm-up
_NORM_GROWTH = 2  # times, for the gradient norm to have grown
_NEAR_STEPS = 50  # before an incident, in which a spike or a change of the learning rate may be its cause
_OF_SPIKES = {
    "data": ("Bad batches, as a replay showed.", "Check the data of those steps."),
    "not_reproducible": (
        "Faulty hardware, or code whose result varies: a bad step did not repeat when it was run again.",
        "Check the devices that ran it.",
    ),
    "weights": (
        "Steps that damaged the weights: a replay found an earlier batch as bad as the spike's own.",
        "If the spikes grow, lower the learning rate, or train with limit_updates=True.",
    ),
}
_MONITOR = "train with stabilizer's callback or monitor, which measures attention and finds a spike's cause."


class Conclusion(NamedTuple):
    likely_cause: str
    next_step: str


def conclude(
    run: RunLog,
    status: str,
    incident: Incident | None,
    spikes: list[Event],
    routers: list[str],
    *,
    is_loss_fine: bool,
    was_limited: bool,
) -> Conclusion:
    """``incident`` is the one that the status is about, and ``routers`` are those that end collapsed."""
    if incident is not None and incident.ended is None:
        return _of_standing(run, incident, spikes)
    if routers:
        return Conclusion(
            "Too little pressure on the routers to balance their load.",
            "Add or raise the load-balancing loss, and resume from before the routers collapsed.",
        )
    if incident is not None:
        check = "Compare the final loss with what you expected."
        kept = "The run needs no action." if status == "recovered" else "The run went on after its remedy."
        return Conclusion(_of_standing(run, incident, spikes).likely_cause, f"{kept} {check}")
    causes = [event.cause for event in spikes if event.cause]
    if causes:
        cause, check = _OF_SPIKES[max(dict.fromkeys(causes), key=causes.count)]
        is_learned = any(event.kind == "spike" and event.cause != "weights" for event in spikes)
        return Conclusion(cause, check + " skip_bad_steps=True leaves such steps out." * is_learned)
    if spikes:
        replay = "give AttentionMonitor a loss_fn, and its watch the batch." if run.steps else _MONITOR
        return Conclusion(
            "Unusual batches, or a learning rate near its limit. Without a replay the log cannot tell which.",
            f"To find out more, {replay}",
        )
    if was_limited:
        return Conclusion(
            "Too high a learning rate, whose steps limit_updates has cut.",
            "Keep limit_updates on, or lower the learning rate.",
        )
    if status == "healthy":
        return Conclusion("None, as nothing went wrong.", "None.")
    if status == "no alarm":
        return Conclusion("None that this log shows.", "Pass the run's whole log, to be sure.")
    return Conclusion(
        "None that the loss shows." if is_loss_fine else "This log cannot tell.", f"To see more, {_MONITOR}"
    )


def _of_standing(run: RunLog, incident: Incident, spikes: list[Event]) -> Conclusion:
    near = [
        event
        for event in spikes
        if event.step - incident.began >= -_NEAR_STEPS and event.step <= incident.step
    ]
    shown = next((event.cause for event in (*incident.events, *near) if event.cause), None)
    rates = {step: float(f"{lr:.6g}") for step, lr in run.learning_rate.items() if step <= incident.step}
    lower = (
        f"a learning rate of {max(rates.values()) / SUGGESTED_LR_CUT:.2g}"
        if any(rates.values())
        else "a lower learning rate"
    )
    began = min([incident.began, *(event.step for event in near)])
    back = f"Go back to a checkpoint from before step {began}"
    if incident.kind not in ALARMS:
        back = f"Keep a checkpoint from before step {began}. If an alarm follows, go back to it"
    if shown in ("data", "not_reproducible"):
        cause, check = _OF_SPIKES[shown]
        return Conclusion(cause, f"{back}, and resume with skip_bad_steps=True. {check}")
    if jump := _lr_jump(rates, incident.began, run.interval):
        return Conclusion(f"A jump of the learning rate {jump}.", f"{back}, and resume without that jump.")
    if incident.kind == "non_finite":
        return Conclusion(
            "A batch with a loss that is not finite, an overflow in fp16, or too high a learning rate.",
            f"{back}, and resume with skip_bad_steps=True. If that skips most steps, use bf16 or {lower}.",
        )
    if (
        not run.measured_steps
        and (found := find_divergence(run.loss, run.grad_norm, run.learning_rate)) is not None
    ):
        resume = f"back to a checkpoint from step {found.best_step} or earlier, and resume with {lower}."
        if (found.norm_growth or 0) > _NORM_GROWTH:
            cause = "Too high a learning rate or too low a precision, since the gradient norm grew too."
            return Conclusion(cause, f"Go {resume}")
        check = f"Check whether the data changed near step {found.onset}. If not, go {resume}"
        return Conclusion("Too high a learning rate, or harder data.", check)
    if incident.kind == "warning" and not incident.layers:
        return Conclusion("Harder data, or too high a learning rate.", f"{back}, and resume with {lower}.")
    return Conclusion("Too high a learning rate.", f"{back}, and resume with {lower}.")


def _lr_jump(rates: dict[int, float], began: int, interval: int) -> str | None:
    """Describe a rise of the learning rate just before an incident, unless it was still warming up."""
    start = began - max(_NEAR_STEPS, 2 * interval)
    earlier = [lr for step, lr in rates.items() if step < start]
    highest = max((lr for step, lr in rates.items() if step >= start), default=0)
    is_past_warmup = len(earlier) > 1 and earlier[-1] <= earlier[-2]
    if is_past_warmup and highest > _LR_JUMP * max(earlier) > 0:
        return f"from {earlier[-1]:.2g} to {highest:.2g}"
    return None
