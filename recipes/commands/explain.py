"""stabilizer explain"""

from stabilizer.cli.options import Out

from .options import Seed, Steps


def explain(seed: Seed = 0, steps: Steps = None, out: Out = None) -> None:
    """Draw what entropy responds to, then train a GPT whose sharp heads are healthy."""
    from stabilizer.cli.output import new_folder

    from ..experiments.explain import COPY_STEPS, explain

    folder = new_folder(out, name="explain")
    copy = explain(folder, seed=seed, steps=steps or COPY_STEPS)["copy"]
    sharpest = min(map(min, copy["normalized_entropy"]))
    events = ", ".join(f"{event['kind']} at step {event['step']}" for event in copy["events"]) or "none"
    print(f"Copy task: accuracy {copy['accuracy']:.1%}, sharpest head {sharpest:.2f}, events: {events}")
    print(f"Figures: {folder / 'entropy.png'}, {folder / 'copy.png'}")
    print(f"Summary: {folder / 'summary.json'}")
