"""One message for each event: where, how far from the earlier level, at what rate, and what to try."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from ..records import DATA_CAUSES, SUGGESTED_LR_CUT, Event, Sample, non_finite_heads
from . import thresholds
from .history import History, RunStats
from .symptoms import NO_PROGRESS_CAUSES, Symptom

_MAX_NAMED = 4  # layers, or heads of a layer, before "and 3 more"
_USE_EARLIER = "Use an earlier checkpoint in place of the final weights."


def describe(kind: str, symptom: Symptom, sample: Sample, history: History, *, alone: bool) -> Event:
    """Word a warning or an alarm. ``alone`` is whether attention shows no symptom beside this one."""
    now, baseline, alarm = history.now, history.baseline, kind != "warning"
    loss = _change("loss", baseline.loss, now.loss)
    logit = _change("the median layer's max logit", baseline.logit, now.logit)
    overall = _change("mean normalised entropy", baseline.entropy, now.entropy)
    where = format_list([_name(name) for name in symptom.layers])

    def there(name: str, earlier: Mapping[str, float], latest: Mapping[str, float]) -> str:
        return _change(name, _mean(earlier, symptom.layers), _mean(latest, symptom.layers))

    def signal(name: str, key: str, earlier: RunStats) -> str:
        return there(name, earlier.signals.get(key, {}), now.signals.get(key, {}))

    entropy = there("normalised entropy there", baseline.entropies, now.entropies)
    updates = signal("the update ratio there", "update_ratio", baseline)
    if alarm:
        advice = _advice(sample, history, stuck=symptom.cause in NO_PROGRESS_CAUSES)
    elif history.safe_age is None:
        advice = _since_when(sample)
    elif sample.remedy:
        advice = f'If an alarm follows, on_collapse="{sample.remedy}" answers it.'
    else:
        advice = "Keep a checkpoint from before now, in case an alarm follows."
    if symptom.cause == "saturation":
        where = format_list([_name(name) + _sharp_heads(sample, name) for name in symptom.layers])
        what = f"attention {'has collapsed' if alarm else 'is saturating'} in {where}"
        facts = [entropy, there("max logit there", baseline.logits, now.logits), loss]
    elif symptom.cause == "alike":
        verb = "have become" if alarm else "are becoming"
        what = f"all tokens {verb} alike in {where}, so every query there attends in the same way"
        facts = [there("query similarity", baseline.similarities, now.similarities), entropy, loss]
    elif symptom.cause == "growth":
        what = f"the weights keep growing while the loss does not fall, most of all in {where}"
        facts = [signal("the weight RMS there", "weight_rms", history.first), loss]
    elif symptom.cause == "logit_growth":
        what = f"the attention logits keep growing while the loss does not fall, most of all in {where}"
        facts = [there("max logit there", history.plateau.logits, now.logits), loss]
    elif symptom.cause == "stall":
        what = f"training has stalled: the loss does not fall, and the updates have shrunk in {where}"
        facts = [signal("the update ratio there", "update_ratio", history.recent), loss]
    elif symptom.cause == "loss" and history.rise_cause == "updates":
        what = "the loss has risen since the weights began to move faster"
        what, facts = what + f", most of all in {where}" * bool(where), [loss, updates, overall]
    elif symptom.cause == "loss" and history.rise_cause == "start":
        what = "the first steps have made the model worse than it was"
        what, facts = (
            what + f", and the weights move fastest in {where}" * bool(where),
            [loss, updates, overall],
        )
    else:
        what = "the loss is diverging" if symptom.cause == "loss" else "the loss keeps being NaN or infinite"
        what += (
            ", but attention looks healthy" * alone if now.entropies else ", and attention was not measured"
        )
        facts = [loss] * (symptom.cause == "loss") + [overall, logit]
        advice = (
            "Check the latest batches and the gradient norm, and keep a checkpoint from before now."
            if symptom.cause == "loss"
            else "Check the targets, the loss function and the precision: bf16 overflows less than fp16."
        )
    if alarm:
        return _alarm(kind, symptom.layers, what, sample, facts, advice)
    return Event(sample.step, kind, symptom.layers, _sentences(what, sample, facts, advice))


def still_standing(kind: str, since: int, layers: Sequence[str], sample: Sample, history: History) -> Event:
    """Word an alarm that a resumed run has brought with it."""
    now, baseline = history.now, history.baseline
    what = f'this run has resumed with its "{kind}" alarm still standing. The trouble began at step {since}'
    what += f" in {format_list([_name(name) for name in layers])}" * bool(layers)
    facts = [
        _change("mean normalised entropy", baseline.entropy, now.entropy),
        _change("loss", baseline.loss, now.loss),
    ]
    advice = _advice(sample, history, stuck=history.stuck_loss is not None)
    return _alarm(kind, layers, what, sample, facts, advice)


def _advice(sample: Sample, history: History, *, stuck: bool) -> str:
    """Say which weights to go back to. A run that is ``stuck`` was so long before it showed."""
    if sample.cause in DATA_CAUSES and history.safe_age is not None and history.first_step is not None:
        fault = "Bad batches have" if sample.cause == "data" else "A step that does not repeat has"
        return (
            f"{fault} come just before. If the loss does not come back, go back to step "
            f"{history.first_step + history.safe_age} or earlier, and resume with skip_bad_steps=True."
        )
    # With attention so sharp, a repair can start afresh without any healthy state.
    repairable = history.now.entropy is not None and history.now.entropy < thresholds.SHARP_ENTROPY
    repair = ' Or resume with on_collapse="repair".' * (repairable and not sample.was_treated)
    if history.safe_age is None or history.first_step is None:
        back = "Go back to an earlier checkpoint, and resume at a lower rate."
        return f"{_since_when(sample)} {back}{repair}"
    lower = f"with max_lr={sample.lr / SUGGESTED_LR_CUT:.2g}" if sample.lr else "at a much lower rate"
    safe = history.first_step + history.safe_age
    back = "Start again" if stuck or not safe else f"Go back to step {safe} or earlier, and resume"
    advice = f"{back} {lower}. A lower rate alone will not undo this.{repair * back.startswith('Go')}"
    if history.began_new and not sample.limits_updates:
        advice += " Or start again with limit_updates=True."
    elif history.began_new and not sample.reparametrized:
        advice += " Or start again with stabilizer.sigma_reparam(model, gamma=1.0)."
    return advice


def _alarm(
    kind: str, layers: Sequence[str], what: str, sample: Sample, facts: Sequence[str], advice: str
) -> Event:
    """Make an alarm's event. A remedy's own event follows it, and takes the place of the ``advice``."""
    advice = f'on_collapse="{sample.remedy}" answers this now.' if sample.remedy else advice
    return Event(sample.step, kind, tuple(layers), _sentences(what, sample, facts, advice))


def _since_when(sample: Sample) -> str:
    return (
        "It has been so since the run was treated."
        if sample.was_treated
        else "It was so at the first sample."
    )


def nan_attention(layers: Sequence[str], sample: Sample, history: History) -> Event:
    first, stats = layers[0], sample.layers[layers[0]]
    total = next(len(x) for x in (stats.entropy, stats.normalized_entropy, stats.max_logit) if x is not None)
    what = f"attention is NaN or infinite, first in {_name(first)}{_heads(non_finite_heads(stats), total)}"
    if len(layers) > 1:
        what += f", and in {len(layers) - 1} later layer{'s' * (len(layers) > 2)}"
    earlier = history.recent.logits.get(first)
    facts = [] if earlier is None else [f"its max logit had been {format_number(earlier)}"]
    advice = "Check that layer's inputs, and resume from an earlier checkpoint, in bf16 or at a lower rate."
    return _alarm("non_finite", layers, what, sample, facts, advice)


def nan_weights(sample: Sample) -> Event:
    assert sample.non_finite_weights
    first, *others = sample.non_finite_weights
    what = f"the weights hold NaN or infinity, first in {first}{', and in others' * bool(others)}"
    advice = (
        "Resume from an earlier checkpoint. Check the latest batches, the loss function and the precision."
    )
    return _alarm("non_finite", (), what, sample, [], advice)


def nan_gradients(sample: Sample) -> Event:
    steps = sample.non_finite_steps
    what = f"the gradient has been NaN or infinite for {steps} step{'s' * (steps > 1)}"
    advice = "Check the latest batches and the precision. If they are fine, go back to an earlier checkpoint."
    return _alarm("non_finite", (), what, sample, [], advice)


def ended_diverged(kind: str, layers: Sequence[str], sample: Sample, history: History) -> Event:
    what = "the run's last steps have made the model much worse"
    what += f", and attention has collapsed in {format_list(list(map(_name, layers)))}" * (kind == "collapse")
    facts = [_change("loss", history.baseline.loss, history.now.loss)]
    return _alarm(kind, layers, what, sample, facts, _USE_EARLIER)


def ended_on_lr_jump(factor: float, sample: Sample) -> Event:
    times = format_number(factor)
    what = f"the run has ended at {times} times its recent learning rate, too soon to show any harm"
    advice = "Evaluate the final weights before you use them."
    return Event(sample.step, "warning", (), _sentences(what, sample, [], advice))


def recovered(since: int, layers: Sequence[str], sample: Sample, history: History) -> Event:
    now = history.now
    values = {"mean normalised entropy": now.entropy, "loss": now.loss}
    facts = [_change(name, None, value) for name, value in values.items()]
    text = _sentences(f"the trouble that began at step {since} has passed", sample, facts, "")
    return Event(sample.step, "recovered", tuple(layers), text)


def _sentences(what: str, sample: Sample, facts: Sequence[str], advice: str) -> str:
    rate = "" if sample.lr is None else f"the learning rate is {sample.lr:.3g}"
    evidence = "; ".join(filter(None, [*facts, rate]))
    evidence = evidence and f"{evidence[0].upper()}{evidence[1:]}."
    return " ".join(filter(None, [f"Step {sample.step}: {what}.", evidence, advice]))


def _change(name: str, earlier: float | None, latest: float | None) -> str:
    if latest is None:
        return ""
    if earlier is None:
        return f"{name} is {format_number(latest)}"
    return f"{name} went from {format_number(earlier)} to {format_number(latest)}"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def _mean(values: Mapping[str, float], layers: Sequence[str]) -> float | None:
    known = [values[name] for name in layers if name in values]
    return fmean(known) if known else None


def _name(layer: str) -> str:
    """The model itself is named "", and its second attention "/2"."""
    return layer if layer.partition("/")[0] else f"model{layer}"


def _sharp_heads(sample: Sample, layer: str) -> str:
    entropy = sample.layers[layer].normalized_entropy
    assert entropy is not None
    sharp = entropy <= max(thresholds.COLLAPSED_ENTROPY, float(entropy.mean()))
    return _heads(sharp.nonzero().flatten().tolist(), len(entropy))


def _heads(heads: Sequence[int], total: int) -> str:
    if total == 1 or not heads:
        return ""
    if len(heads) == total:
        return " (all heads)"
    return f" (head{'s' * (len(heads) > 1)} {format_list([str(head) for head in heads])})"


def format_list(names: Sequence[str], most: int = _MAX_NAMED) -> str:
    if len(names) > most + 1:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return ", ".join(names)
