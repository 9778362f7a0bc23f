"""Hugging Face models and tokenizers, by name or folder. No code from a checkpoint is ever run.

model, tokenizer = load_model("openai-community/gpt2", causal=True), load_tokenizer("openai-community/gpt2")
"""

import importlib.util
import json
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...errors import InputError

# What DDP, torch.compile, FSDP and activation checkpointing add to the names in a state dict.
_WRAPPER_PREFIX = re.compile(r"(module\.|_orig_mod\.)+")
_WRAPPER_INFIX = re.compile(r"(\._orig_mod|\._(fsdp|checkpoint)_wrapped_module)+\.")
_BUFFERS = re.compile(r"(att(n|ention)\.bias|masked_bias|causal_mask|inv_freq)$")  # as older versions saved


def load_model(source: str, *, causal: bool = False, dtype: torch.dtype | str = torch.float32) -> Any:
    """Load a model in eval mode on the CPU, as the class it was saved from, or as a language model.

    Every weight comes from the checkpoint, and every weight of its blocks is used. Other weights that are
    left over get a warning. ``dtype="auto"`` keeps the checkpoint's precision.
    """
    with _quiet_transformers(source, "model") as transformers:
        folder = Path(source)
        if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
            return _load_adapter(folder, causal=causal, dtype=dtype)
        if folder.is_dir() and not (folder / "config.json").is_file():
            inside = sorted(path.parent for path in folder.glob("*/config.json"))
            remedy = f"such as {inside[0]}" if inside else "as written by save_pretrained"
            raise InputError(f"{source} has no config.json. Pass a checkpoint folder, {remedy}.")
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        load = partial(
            _model_class(transformers, config, source, causal=causal).from_pretrained,
            source,
            dtype=dtype,
            trust_remote_code=False,
            weights_only=True,
            # A config may name kernels on the Hub here, which are code too.
            attn_implementation=None,
            experts_implementation=None,
            ignore_mismatched_sizes=True,  # to be reported below, in one line
            output_loading_info=True,
        )
        model, found = load()
        if renames := _wrapper_renames(found["unexpected_keys"]):
            del model
            model, found = load(key_mapping=renames)
    _require_every_weight(source, type(model).__name__, found)
    _require_all_used(source, model, found["unexpected_keys"])
    return model.eval()


def load_tokenizer(source: str) -> Any:
    """Load the tokenizer that was saved with a model."""
    with _quiet_transformers(source, "tokenizer") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # From a folder with only a config, transformers builds a tokenizer that knows no word.
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens) - {"▁"}:
        raise InputError(f"{source} holds no tokenizer. Save one there with tokenizer.save_pretrained.")
    return tokenizer


def _wrapper_renames(keys: Collection[str]) -> dict[str, str]:
    """Return the ``key_mapping`` that takes the names of DDP and other wrappers out of these keys.

    It maps parts, not whole names: transformers renames some keys before it lists them, and hides others.
    """
    outer = {f"^{re.escape(match[0])}": "" for key in keys if (match := _WRAPPER_PREFIX.match(key))}
    return outer | {re.escape(match[0]): "." for key in keys for match in _WRAPPER_INFIX.finditer(key)}


def _model_class(transformers: Any, config: Any, source: str, *, causal: bool) -> Any:
    if causal:
        saved = "".join(config.architectures or [])
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or saved.endswith("ForMaskedLM"):
            raise InputError(
                f"{source} is a {saved or config.model_type}, which does not predict the next token. "
                "Pass a causal language model, such as openai-community/gpt2."
            )
        return transformers.AutoModelForCausalLM
    for name in config.architectures or []:
        saved_as = getattr(transformers, name, None)
        if isinstance(saved_as, type) and issubclass(saved_as, transformers.PreTrainedModel):
            return saved_as
    return transformers.AutoModel


def _load_adapter(folder: Path, *, causal: bool, dtype: torch.dtype | str) -> Any:
    """Load a PEFT checkpoint, and merge it into the base model that it names."""
    if importlib.util.find_spec("peft") is None:
        raise InputError(f"{folder} holds a PEFT adapter, which needs peft: pip install peft")
    import peft

    base = json.loads((folder / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
    if not base:
        raise InputError(f"{folder} names no base model. Set base_model_name_or_path in adapter_config.json.")
    model = load_model(base, causal=causal, dtype=dtype)
    wrapped = peft.PeftModel(model, peft.PeftConfig.from_pretrained(str(folder)))
    found = wrapped.load_adapter(str(folder), "default", torch_device="cpu")
    _require_every_weight(str(folder), type(model).__name__, found._asdict())
    _require_all_used(str(folder), wrapped, found.unexpected_keys, config="adapter_config.json")
    return wrapped.merge_and_unload().eval()


def _require_every_weight(source: str, kind: str, found: dict[str, Any]) -> None:
    """Raise ``InputError`` if the checkpoint lacks a weight, or has it in another shape."""
    random = sorted({*found["missing_keys"], *(entry[0] for entry in found.get("mismatched_keys", ()))})
    if not random:
        return
    wrapped = any(key.endswith("weight_raw") for key in found["unexpected_keys"])
    raise InputError(
        f"{source} lacks {len(random)} of {kind}'s weights or has them in another shape, such as "
        f"{random[0]}, so they would be random. "
        + (
            "It was saved with σReparam in place: pass its state dict through stabilizer.merge_reparam."
            if wrapped
            else "Check that config.json belongs to these weights."
        )
    )


def _require_all_used(source: str, model: Any, keys: Collection[str], *, config: str = "config.json") -> None:
    """Raise ``InputError`` if an unused weight belongs to a block, and warn of the other unused ones.

    A spare head, such as BERT's pooler, changes no attention. A spare part of a block does.
    """
    parts = tuple(
        key.removesuffix("raw") for key in keys if key.endswith("weight_raw")
    )  # σReparam's, beside Ŵ
    spare = sorted(key for key in keys if not _BUFFERS.search(key) and not key.startswith(parts))
    # A checkpoint's names may have the base model's prefix where the model's lack it, or the other way round.
    stacks = {_block_list_name(name) for name, _ in model.named_parameters()} - {""}
    inside = [
        k
        for k in spare
        if (its := _block_list_name(k)) and any(its.endswith(s) or s.endswith(its) for s in stacks)
    ]
    if inside:
        raise InputError(
            f"{source} has {len(inside)} weights that {type(model).__name__}'s blocks have no place for, "
            f"such as {inside[0]}, so only part of it would be measured. Check that {config} is theirs."
        )
    if spare:
        names = ", ".join(dict.fromkeys(key.rpartition(".")[0] or key for key in spare[:6]))
        warnings.warn(
            f"stabilizer left {len(spare)} weights of {source} unused, such as {names}.", stacklevel=3
        )


def _block_list_name(name: str) -> str:
    """Name the list of blocks that a weight is in: ".encoder.layer" for encoder.layer.3.dense.weight."""
    match = re.match(r"(.*?)\.\d+\.", f".{name}")
    return match[1] if match else ""


@contextmanager
def _quiet_transformers(source: str, what: str) -> Iterator[Any]:
    """Yield transformers with its reports and bars off, and turn whatever it raises into one line."""
    if importlib.util.find_spec("transformers") is None:
        raise InputError("This command needs transformers: pip install transformers")
    path = Path(source)
    if path.is_file():
        raise InputError(f"{source} is a file. Pass the folder that save_pretrained wrote.")
    if not path.exists() and (path.is_absolute() or source.startswith((".", "~")) or source.count("/") > 1):
        raise InputError(f"There is no folder {source}. Pass a checkpoint folder or a Hugging Face name.")
    import transformers
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    if path.exists():  # a download keeps its bar
        logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:  # a damaged file raises anything from KeyError to a parser's own class
        first, _, rest = str(error).strip().partition("\n")
        reason = " ".join([first, *rest.split()[:30] * first.endswith(":")]).rstrip(". ")
        reason = f"it names something unknown, {reason}" if isinstance(error, KeyError) else reason
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The {what} in {source} needs its own code, which stabilizer never runs. "
                "Load it yourself, and run it inside stabilizer.measure(model)."
            ) from error
        if "weights_only" in str(error):
            reason = "its weights file is damaged, or a pickle that holds more than tensors"
        if path.exists():
            raise InputError(
                f"Cannot load a {what} from {source}: {reason}. Check config.json and its other files."
            ) from error
        raise InputError(
            f"There is no folder {source}, and no {what} of that name loads from Hugging Face ({reason}). "
            "Check the name and the network."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
