"""Finding the wrapped weights in a state dict and merging them, without the model."""

import re
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

from .._torch import copy_format_versions
from .wrapped_weight import REQUIRED_SUFFIXES, is_whole, read_from_state_dict, stored_keys

_WRAPPED_KEY = re.compile(rf"(.*weight)_(?:{'|'.join(REQUIRED_SUFFIXES)})")


def wrapped_names(state_dict: Mapping[Any, Any]) -> list[str]:
    """List the plain names of a state dict's wrapped weights. Raise if one is incomplete or sharded."""
    stems = Counter(match[1] for key in state_dict if (match := _WRAPPED_KEY.fullmatch(str(key))))
    # One key is not enough: torch's spectral_norm has a `weight_u` too.
    names = [name for name, count in stems.items() if count > 1]
    required = (f"{name}_{suffix}" for name in names for suffix in REQUIRED_SUFFIXES)
    if missing := [key for key in required if key not in state_dict]:
        raise ValueError(
            f"This state dict lacks {missing[0]!r}, so its σReparam weights cannot be merged. "
            "If the checkpoint is in several files, join them into one dict first."
        )
    if sharded := [name for name in names if not is_whole(state_dict[f"{name}_raw"])]:
        raise ValueError(f"{sharded[0]!r} is sharded in this state dict. Gather a full state dict first.")
    return names


def merge_state_dict(state_dict: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copy a state dict, or a checkpoint around one, with Ŵ in the place of each wrapped weight's tensors."""
    plain_name = {key: name for name in wrapped_names(state_dict) for key in stored_keys(name)}
    merged: dict[Any, Any] = OrderedDict() if isinstance(state_dict, OrderedDict) else {}
    copy_format_versions(state_dict, merged)
    for key, value in state_dict.items():
        if key not in plain_name:
            merged.setdefault(key, merge_state_dict(value) if type(value) in (dict, OrderedDict) else value)
        elif key.endswith("_raw"):
            merged[plain_name[key]] = read_from_state_dict(state_dict, plain_name[key]).merged()
    return merged
