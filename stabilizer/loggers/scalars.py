"""The names under which a sample is logged."""

from collections.abc import Sequence
from statistics import fmean

from ..records import STREAKS, WHOLE_MODEL, Event, Sample

STATISTICS = ("entropy", "normalized_entropy", "max_logit", "effective_span", "q_similarity")
LOSS = "stabilizer/loss"
LOSS_NOISE = "stabilizer/loss_noise"
LR = "stabilizer/lr"
UPDATE_SCALE = "stabilizer/update_scale"
SKIPPED_STEPS = "stabilizer/skipped_steps"
GRAD_NORM = "stabilizer/grad_norm"
LOG_Z = "stabilizer/output_log_z"
STREAK_START = "stabilizer/{}_from/{}"  # takes the kind and the cause, or "unknown"; its value is a step
EVENTS = "stabilizer/events"  # TensorBoard text, for people
EVENT_DATA = "stabilizer/event_data"  # TensorBoard text, as JSON
EVENT_MARK = "stabilizer/event/{}"  # takes the kind of event
EVENT_LAYERS = "event_{}/"  # takes the kind, and is followed by a layer
HEADS = "attention_head_entropy/"  # followed by a layer and a head
MEAN_ENTROPY = "stabilizer/normalized_entropy"
MAX_LOGIT = "stabilizer/max_logit"
LOG_ID = "stabilizer/log_id"
RESUMED_LOG_ID = "stabilizer/resumed_log_id"


def logged_name(layer: str) -> str:
    """Return a layer's name in logs, where the model itself cannot go by the empty string."""
    return f"model{layer}" if layer[:1] in ("", "/") else layer


def is_by_layer(tag: str) -> bool:
    """Tell whether a tag belongs to one layer or block, and not to the whole model."""
    return "/" in tag and not tag.startswith("stabilizer/")


def event_marks(events: Sequence[Event]) -> dict[str, float]:
    """Return events and their layers as scalars of 1, which every logger takes."""
    kinds = [EVENT_MARK.format(event.kind) for event in events]
    layers = [
        EVENT_LAYERS.format(event.kind) + logged_name(layer) for event in events for layer in event.layers
    ]
    # Some loggers refuse a step that has passed, so a streak's first step is given as a value.
    streaks = (event for event in reversed(events) if event.kind in STREAKS)
    starts = {STREAK_START.format(one.kind, one.cause or "unknown"): float(one.step) for one in streaks}
    return dict.fromkeys(kinds + layers, 1.0) | starts


def log_ids(sample: Sample) -> dict[str, float]:
    """Return the ids in a monitor's first sample. Log them first: a new id starts a new part of a log."""
    ids = {LOG_ID: sample.log_id, RESUMED_LOG_ID: sample.resumed_log_id}
    return {tag: float(value) for tag, value in ids.items() if value is not None}


def whole_model_scalars(sample: Sample) -> dict[str, float]:
    """Return the mean normalised entropy and the max logit over all layers, where measured."""
    values = {}
    if entropy := sample.layer_means("normalized_entropy"):
        values[MEAN_ENTROPY] = fmean(entropy.values())
    if logits := sample.layer_means("max_logit"):
        values[MAX_LOGIT] = max(logits.values(), key=lambda value: (value != value, value))  # NaN wins
    return values


def scalars(sample: Sample, *, per_head: bool = False) -> dict[str, float]:
    """Return everything measured in the sample, by tag. What was not measured is absent."""
    values = log_ids(sample) | whole_model_scalars(sample)
    known = {
        LOSS: sample.loss,
        LOSS_NOISE: sample.loss_noise,
        LR: sample.lr,
        "stabilizer/clipped_heads": sample.clipped_heads,
        UPDATE_SCALE: sample.update_scale,
        SKIPPED_STEPS: sample.skipped_steps,
    }
    values.update({tag: float(value) for tag, value in known.items() if value is not None})
    for statistic in STATISTICS:
        for layer, value in sample.layer_means(statistic).items():
            values[f"attention_{statistic}/{logged_name(layer)}"] = value
    values.update(
        {f"spectral_norm/{logged_name(layer)}": norm for layer, norm in sample.spectral_norms.items()}
    )
    for signal, blocks in sample.signals.items():
        for block, value in blocks.items():
            values[f"stabilizer/{signal}" if block == WHOLE_MODEL else f"{signal}/{logged_name(block)}"] = (
                value
            )
    if per_head:
        for layer, stats in sample.layers.items():
            for head, value in enumerate([] if stats.entropy is None else stats.entropy.tolist()):
                values[f"{HEADS}{logged_name(layer)}/{head}"] = value
    return values
