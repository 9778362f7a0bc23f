"""Find the attention that a model runs, and hand each call on as an ``AttentionCall``.

- `session` attaches to a model, and `mode` sees each of its torch calls. `compiled` does so in compiled code.
- `backends` recognises and reads each kind of attention.
- `tracing` knows where a tensor came from, and so which of its axes holds the heads.
- `replay` runs part of a step again, and leaves the real run as it was.
- `listeners` passes the calls on to whoever asked for them.
"""

from .backends.handover import observe_attention
from .compiled import keep_compiled
from .errors import Unmeasurable, failure_reason
from .layer_replay import LayerReplay, replaying_layer
from .replay import save_random_state
from .session import evaluating, intercept
from .step_replay import replaying_step

__all__ = [
    "LayerReplay",
    "Unmeasurable",
    "evaluating",
    "failure_reason",
    "intercept",
    "keep_compiled",
    "observe_attention",
    "replaying_layer",
    "replaying_step",
    "save_random_state",
]
