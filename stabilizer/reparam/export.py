"""`save_pretrained` on a model that is still wrapped."""

import functools
from typing import Any

from torch import nn

from stabilizer.reparam.layer import Wrapped
from stabilizer.reparam.state import merged, read, wrapped_names


def guard_export(model: nn.Module) -> None:
    """Have every Hugging Face model in here save Ŵ under its plain key, beside the parts.

    Otherwise `from_pretrained` would start those layers at random. Refusing is no option, and neither is
    saving Ŵ alone: the Hugging Face Trainer writes its checkpoints this way, and resumes from the parts.
    """
    for module in model.modules():
        pretrained = any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)
        if pretrained and any(isinstance(layer, Wrapped) for layer in module.modules()):
            vars(module).setdefault("save_pretrained", functools.partial(_save_pretrained, module))


def unguard_export(model: nn.Module) -> None:
    for module in model.modules():
        if getattr(vars(module).get("save_pretrained"), "func", None) is _save_pretrained:
            del module.save_pretrained


def _save_pretrained(model: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
    state = dict(model.state_dict() if state_dict is None else state_dict)
    state.update({name: merged(read(state, name)).cpu() for name in wrapped_names(state)})
    return type(model).save_pretrained(model, *args, state_dict=state, **kwargs)
