"""QK-clip: find the rows that make each head's logits, and scale them down where the logits pass a limit.

In the order in which to read them:

- `clipping` is what the monitor calls: it decides which heads to clip after a sampled step.
- `layers` keeps what this rank knows of each layer, and probes a layer when that is due.
- `head_rows` finds each head's rows. It runs the layer through `probe`, and `leaks` checks the answer.
- `scaling` multiplies those rows, and the copies that the optimizers from `optimizer_search` keep.

Of capture it uses only `LayerReplay`.
"""

from .clipping import QKClip

__all__ = ["QKClip"]
