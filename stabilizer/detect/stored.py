"""The format of the detector's stored state, and how to read earlier ones."""

from typing import Any

from . import thresholds

FORMAT = 2


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Return a stored state in the present format. It raises if the format is unknown."""
    if state.get("format") not in (1, FORMAT):
        raise ValueError(
            f"This detector state has format {state.get('format')!r}, and this version of stabilizer "
            f"reads formats 1 and {FORMAT}. Resume with the version that wrote it."
        )
    return _from_format_1(state) if state["format"] == 1 else state


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1, which had a run's start in three numbers, and one word for both of its alarms."""
    history, incident = dict(state["history"]), state["incident"]
    loss, entropy = history.pop("first_loss"), history.pop("highest_entropy")
    del history["lowest_saturation"]
    first = history["before"] if history["before"]["entropies"] else history["usual"]
    if (entropy or 0) > thresholds.FLAT_ENTROPY:
        first = {
            "entropies": dict.fromkeys(first["entropies"], entropy),
            "logits": dict.fromkeys(first["logits"], 1.0),
        }
    history["first"] = first | {"loss": loss}
    if history["before"]["entropies"] or history["before"]["loss"] is not None:
        history["safe_age"] = (
            history["age"] if incident is None else max(incident["step"] - history["first_step"] - 1, 0)
        )
    if incident is not None:
        kind = (
            "uniform"
            if "alike" in state["seen_since"] and "saturation" not in state["seen_since"]
            else "collapse"
        )
        incident = incident | {"said": [kind if what == "alarm" else what for what in incident["said"]]}
    return state | {"history": history, "incident": incident}
