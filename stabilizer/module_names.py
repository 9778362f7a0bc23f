"""The names of a model's modules, without what DDP, FSDP, `torch.compile` and the like add to them."""

from torch import nn

from ._torch import WRAPPER_NAMES
from .patterns import Aliases, Patterns, select

# By class, since a user's own attribute may be called `module` too. Accelerate wraps with these.
_WRAPPED = {
    "module": ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine"),
    "_forward_module": ("_FabricModule",),
    "_original_module": ("_FabricModule",),
}


class Stages(nn.ModuleDict):
    """A rank's pipeline stages. Their keys are part of their modules' names only if ``prefixed``."""

    prefixed = False


def module_names(model: nn.Module, include: Patterns = None, exclude: Patterns = None) -> dict[int, str]:
    """The chosen modules' names by id, as they are without any wrapper."""
    names, aliases = all_names(model)
    chosen = set(select(names.values(), include, exclude, aliases=aliases))
    return {key: name for key, name in names.items() if name in chosen}


def all_names(model: nn.Module) -> tuple[dict[int, str], Aliases]:
    """Every module's name by id, and by name how it is also called, with the wrappers' attributes."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, got {type(model).__name__}. Pass the model itself.")
    names: dict[int, str] = {}
    aliases: dict[str, list[str]] = {}

    def visit(module: nn.Module, name: str, alias: str, full: str) -> None:
        names[id(module)] = name
        if others := {alias, full} - {name}:
            aliases.setdefault(name, []).extend(others)
        for part, child in module.named_children():
            if id(child) not in names:
                kept = "" if part in WRAPPER_NAMES else part
                own = name if _wraps(module, part) else _join(name, kept)
                visit(child, own, _join(alias, kept), _join(full, part))

    visit(model, "", "", "")
    return names, aliases


def _wraps(module: nn.Module, attribute: str) -> bool:
    if isinstance(module, Stages):
        return not module.prefixed
    return attribute in _WRAPPED and any(cls.__name__ in _WRAPPED[attribute] for cls in type(module).__mro__)


def _join(name: str, part: str) -> str:
    return f"{name}.{part}" if name and part else name or part
