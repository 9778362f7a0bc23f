"""The names under which a sample is logged."""

from collections.abc import Sequence
from statistics import fmean

from ..records import Event, Sample

STATISTICS = ("entropy", "normalized_entropy", "max_logit", "effective_span", "q_similarity")
LOSS, LOSS_NOISE, LR = "stabilizer/loss", "stabilizer/loss_noise", "stabilizer/lr"
EVENTS, EVENT_DATA = "stabilizer/events", "stabilizer/event_data"  # TensorBoard's text: prose, and JSON
EVENT_MARK, EVENT_LAYERS = "stabilizer/event/{}", "event_{}/"  # with the kind, and then a layer
HEADS = "attention_head_entropy/"
MEAN_ENTROPY, MAX_LOGIT = "stabilizer/normalized_entropy", "stabilizer/max_logit"
LOG_ID, RESUMED_LOG_ID = "stabilizer/log_id", "stabilizer/resumed_log_id"


def logged_name(layer: str) -> str:
    """A layer's name in logs, where the model itself cannot go by the empty string."""
    return f"model{layer}" if layer[:1] in ("", "/") else layer


def is_by_layer(tag: str) -> bool:
    return "/" in tag and not tag.startswith("stabilizer/")


def event_marks(events: Sequence[Event]) -> dict[str, float]:
    """Events and their layers as scalars, which every logger takes."""
    kinds = [EVENT_MARK.format(event.kind) for event in events]
    layers = [
        EVENT_LAYERS.format(event.kind) + logged_name(layer) for event in events for layer in event.layers
    ]
    return dict.fromkeys(kinds + layers, 1.0)


def log_ids(sample: Sample) -> dict[str, float]:
    """The ids that a monitor's first sample has. Log them first: a reader begins a new part at a new id."""
    ids = {LOG_ID: sample.log_id, RESUMED_LOG_ID: sample.resumed_log_id}
    return {tag: float(value) for tag, value in ids.items() if value is not None}


def whole_model_scalars(sample: Sample) -> dict[str, float]:
    """The whole model in two numbers, where they were measured."""
    values = {}
    if entropy := sample.layer_means("normalized_entropy"):
        values[MEAN_ENTROPY] = fmean(entropy.values())
    if logits := sample.layer_means("max_logit"):
        values[MAX_LOGIT] = max(logits.values(), key=lambda value: (value != value, value))  # NaN wins
    return values


def scalars(sample: Sample, *, per_head: bool = False) -> dict[str, float]:
    """Everything measured in the sample. What was not measured is absent."""
    values = log_ids(sample) | whole_model_scalars(sample)
    known = {
        LOSS: sample.loss,
        LOSS_NOISE: sample.loss_noise,
        LR: sample.lr,
        "stabilizer/clipped_heads": sample.clipped_heads,
    }
    values.update({tag: float(value) for tag, value in known.items() if value is not None})
    for statistic in STATISTICS:
        for layer, value in sample.layer_means(statistic).items():
            values[f"attention_{statistic}/{logged_name(layer)}"] = value
    values.update(
        {f"spectral_norm/{logged_name(layer)}": norm for layer, norm in sample.spectral_norms.items()}
    )
    for signal, blocks in sample.signals.items():
        values.update({f"{signal}/{logged_name(block)}": value for block, value in blocks.items()})
    if per_head:
        for layer, stats in sample.layers.items():
            for head, value in enumerate([] if stats.entropy is None else stats.entropy.tolist()):
                values[f"{HEADS}{logged_name(layer)}/{head}"] = value
    return values
