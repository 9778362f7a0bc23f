"""The one way to run part of a step again, without a trace on the real run.

`running` has the context manager. `restoring` puts back the state that the second run changes, which
`reachable` finds. `user_hooks` keeps out the user's hooks that only look, which `hook_source` tells apart.
`written_names` tells whether the code may change data that is too large to put back.
"""

from .reachable import ReachableState
from .restoring import save_random_state
from .running import StopReplay, copy_kv_caches, is_kv_cache, replay
from .user_hooks import HookFilter

__all__ = [
    "HookFilter",
    "ReachableState",
    "StopReplay",
    "copy_kv_caches",
    "is_kv_cache",
    "replay",
    "save_random_state",
]
