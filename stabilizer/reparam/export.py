"""`save_pretrained` on a model that is still wrapped writes Ŵ under its plain key, beside W and γ.

Otherwise `from_pretrained` would start those layers at random. Refusing is no option, and neither is saving
Ŵ alone: the Hugging Face Trainer writes its checkpoints this way, and resumes from W and γ.
"""

import functools
from typing import Any

from torch import nn

from .._torch import locals_of_caller
from .state_dicts import wrapped_names
from .wrapped_weight import read_from_state_dict


def is_being_exported() -> bool:
    """Return whether some `save_pretrained` is asking for the state dict.

    Only the stack can tell: the model being saved may be a parent of the one that `sigma_reparam` was shown.
    """
    saving = locals_of_caller("save_pretrained")
    return saving is not None and not saving.get("distributed_checkpoint")  # That format only resumes.


def guard_export(model: nn.Module) -> None:
    """Cover `save_pretrained(state_dict=...)` too, which accelerate and the Trainer use under FSDP."""
    for module in model.modules():
        if any(cls.__name__ in ("PreTrainedModel", "PeftModel") for cls in type(module).__mro__):
            vars(module).setdefault("save_pretrained", functools.partial(_save_pretrained, module))


def unguard_export(model: nn.Module) -> None:
    """Undo `guard_export`."""
    for module in model.modules():
        if getattr(vars(module).get("save_pretrained"), "func", None) is _save_pretrained:
            del module.save_pretrained


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Add Ŵ to a given state dict, and save. Pickled models name this function: it cannot move."""
    if state := kwargs.get("state_dict"):
        plain = {name: read_from_state_dict(state, name).merged().cpu() for name in wrapped_names(state)}
        kwargs["state_dict"] = {**state, **plain}
    return type(model).save_pretrained(model, *args, **kwargs)
