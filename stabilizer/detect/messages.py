"""One message for each event: where, how far from the earlier level, at what rate, and what to try."""

from collections.abc import Sequence
from statistics import fmean

from ..records import Event, Sample
from .history import History
from .rule import NAMED_ENTROPY, Sign, non_finite_heads

_NAMED = 4  # layers, or heads of a layer, before "and 3 more"
_LOWER = "Lower the learning rate, warm up for longer, or apply stabilizer.sigma_reparam if you have not."
_LOWER_OR_PRE_NORM = (
    "Lower the learning rate, warm up for longer, or normalise before each block instead of after it."
)


def describe(kind: str, sign: Sign, sample: Sample, history: History) -> Event:
    now, before = history.now, history.before
    loss = _change("loss", before.loss, now.loss)
    logit = _change("the median layer's max logit", before.logit, now.logit)
    entropy = _change(
        "normalised entropy there", _mean(before.entropies, sign.layers), _mean(now.entropies, sign.layers)
    )
    if sign.cause == "saturation":
        where = _list([_name(name) + _sharp_heads(sample, name) for name in sign.layers])
        verb = "has collapsed" if kind == "collapse" else "is saturating"
        text = _sentences(f"attention {verb} in {where}", sample, [entropy, logit, loss], _LOWER)
    elif sign.cause == "alike":
        verb = "have become" if kind == "uniform" else "are becoming"
        where = _list([_name(name) for name in sign.layers])
        what = f"all tokens {verb} alike in {where}, so every query there attends in the same way"
        earlier, latest = (_mean(level.similarities, sign.layers) for level in (before, now))
        changes = [_change("query similarity", earlier, latest), entropy, loss]
        text = _sentences(what, sample, changes, _LOWER_OR_PRE_NORM)
    else:
        what = "the loss is diverging" if sign.cause == "loss" else "the loss keeps being NaN or infinite"
        what += ", but attention looks healthy" if now.entropies else ", and attention was not measured"
        advice = (
            "Check the latest batches and the gradient norm, or lower the learning rate."
            if sign.cause == "loss"
            else "Check the targets, the loss function and the precision: bf16 overflows less than fp16."
        )
        changes = [_change("mean normalised entropy", before.entropy, now.entropy), logit]
        text = _sentences(what, sample, [loss] * (sign.cause == "loss") + changes, advice)
    return Event(sample.step, kind, sign.layers, text)


def non_finite(layers: Sequence[str], sample: Sample, history: History) -> Event:
    first, stats = layers[0], sample.layers[layers[0]]
    total = next(len(x) for x in (stats.entropy, stats.normalized_entropy, stats.max_logit) if x is not None)
    what = f"attention is NaN or infinite, first in {_name(first)}{_heads(non_finite_heads(stats), total)}"
    if len(layers) > 1:
        what += f", and in {len(layers) - 1} later layer{'s' * (len(layers) > 2)}"
    earlier = history.usual.logits.get(first)
    facts = [] if earlier is None else [f"its max logit had been {_number(earlier)}"]
    advice = "Check that layer's inputs, use bf16 rather than fp16, or lower the learning rate."
    return Event(sample.step, "non_finite", tuple(layers), _sentences(what, sample, facts, advice))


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
        return f"{name} is {_number(latest)}"
    return f"{name} went from {_number(earlier)} to {_number(latest)}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def _mean(values: dict[str, float], layers: Sequence[str]) -> float | None:
    known = [values[name] for name in layers if name in values]
    return fmean(known) if known else None


def _name(layer: str) -> str:
    """The model itself is named "", and its second attention "/2"."""
    return layer if layer.partition("/")[0] else f"model{layer}"


def _sharp_heads(sample: Sample, layer: str) -> str:
    entropy = sample.layers[layer].normalized_entropy
    assert entropy is not None
    sharp = entropy <= max(NAMED_ENTROPY, float(entropy.mean()))
    return _heads(sharp.nonzero().flatten().tolist(), len(entropy))


def _heads(heads: Sequence[int], total: int) -> str:
    if total == 1 or not heads:
        return ""
    if len(heads) == total:
        return " (all heads)"
    return f" (head{'s' * (len(heads) > 1)} {_list([str(head) for head in heads])})"


def _list(names: Sequence[str]) -> str:
    if len(names) > _NAMED + 1:
        return f"{', '.join(names[:_NAMED])} and {len(names) - _NAMED} more"
    return ", ".join(names)
