"""Tiny random models of every architecture, with inputs, made without knowing any of them.

A configuration is shrunk by the names of its fields, and inputs are guessed from the arguments of
``forward``. Several guesses are offered, the smallest first; the caller takes the first that runs.
"""

import inspect
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

# All different, so that one axis cannot pass for another.
SEQUENCES = 2
HEADS = 6
TOKENS = 20
DECODED = 7
_MAX_PARAMETERS = 70e6
_SIZES = {
    r"(.*_)?(key_value|kv)_heads": 2,
    r"(.*_)?(attention_heads|n_heads?|num_heads)": HEADS,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r"(.*_)?head_(dim|size)|d_kv|d_head|dim_head|kv_channels|.*_lora_rank": 16,
    r"(.*_)?(hidden_(size|dim)|embed_dim|embedding_(size|dim))|d_model|n_embd|(emb_|projection_)?dim": 96,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim|feedforward)|d_ff|d_inner": 192,
    r"(.*_)?(num|n)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok": 3,  # in JetMoE, times the key-value heads, these are the heads
    r"moe_topk|moe_k|(mamba_)?n_groups?|topk_group": 2,
    r".*vocab_size.*": 512,
    r"sliding_window|(mamba_)?chunk_size|index_topk": 8,
    r"image_size": 64,
}
_INITIALISERS = re.compile("(uniform|normal|erfinv|mul|add|clamp)_$")
_UNSET = {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1, "vocab_size": 512}
_SMALL_FIRST = (
    "test atto femto pico nano xxs tiny _ti xs mini [a-z_]0 _t$ small _s 18 26 base"  # timm's names
)
_DEPTH = re.compile(r"(.*_)?(layers|n_layer|depths?|num_blocks)")


@dataclass(frozen=True)
class Candidate:
    """A model, the inputs to try on it, and how to get it with "eager" or "default" attention."""

    build: Callable[[str], nn.Module]
    inputs: Callable[[nn.Module], Iterator[dict[str, Tensor]]]


def architectures() -> list[str]:
    """Each model class that transformers builds from a model type, and each of timm's model files."""
    names = []
    if find_spec("transformers"):
        names += [f"transformers/{kind}" for kind in _classes()]
    if find_spec("timm"):
        names += [f"timm/{family}" for family in import_timm().list_modules()]
    return names


def candidates(name: str) -> Iterator[Candidate]:
    """Yield ways to build a small model of an architecture, the smallest first."""
    library, kind = name.split("/")
    if library == "transformers":
        for narrow, shallow in (True, True), (True, False), (False, True):
            yield Candidate(partial(_transformers, kind, narrow, shallow), _transformers_inputs)
        return
    timm = import_timm()
    smallest = min(timm.list_models(module=kind), key=_size_rank)
    depths: list[dict[str, Any]] = [{"depth": 2}, {"depths": (2, 2, 2, 2)}, {}]
    for size, depth in product([{"img_size": 96}, {}], depths):
        yield Candidate(partial(_timm, smallest, size | depth), _timm_inputs)


def import_timm() -> Any:
    """Import timm, if need be without torchvision, of which its models need only a few names."""
    if "timm" not in sys.modules:
        try:
            import_module("torchvision")
        except ImportError:
            parts = "ops ops.misc models models.feature_extraction transforms transforms.functional datasets"
            names = ["torchvision", *(f"torchvision.{part}" for part in parts.split())]
            sys.modules.update({name: mock.MagicMock() for name in names})
            vars(sys.modules["torchvision.ops.misc"])["FrozenBatchNorm2d"] = type("Frozen", (nn.Module,), {})
            try:
                import_module("timm")
            finally:
                for name in names:
                    del sys.modules[name]
    return import_module("timm")


class _WithoutInitialising(TorchFunctionMode):
    """Most of the time to build a model goes on drawing weights that are then replaced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(tensor, nn.Parameter) and _INITIALISERS.search(func.__name__) and tensor.ndim > 1:
            return tensor
        return func(*args, **(kwargs or {}))


def _random(make: Callable[[], nn.Module]) -> nn.Module:
    sizes = []

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        sizes.append(parameter.numel())
        if sum(sizes) > _MAX_PARAMETERS:
            raise ValueError(f"it still has over {_MAX_PARAMETERS / 1e6:.0f} million parameters")

    torch.manual_seed(0)
    with register_module_parameter_registration_hook(count), _WithoutInitialising():
        model = make().float().eval()
    for parameter in model.parameters():  # fresh models attend almost uniformly, and all heads alike
        if parameter.ndim > 1 and parameter.numel() and parameter.is_floating_point():
            bound = (3 / min(parameter[0].numel(), parameter.numel() // parameter.shape[1] * 9)) ** 0.5
            parameter.data.uniform_(-bound, bound)
    for module in model.modules():
        # With no statistics yet it would not normalise, and at logits of 1e5 two runs differ by rounding.
        if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d)):
            module.train()
    return model


# transformers


@cache
def _classes() -> dict[str, str]:
    """The bare model where there is one, and one model type for each class."""
    auto = import_module("transformers.models.auto.modeling_auto")
    tables = [table for name, table in vars(auto).items() if name.endswith("_MAPPING_NAMES")]
    tables.remove(auto.CONFIG_MAPPING_NAMES)
    classes: dict[str, str] = {}
    for table in (auto.MODEL_MAPPING_NAMES, *tables):
        for kind, names in table.items():
            classes.setdefault(kind, names if isinstance(names, str) else names[0])
    kinds = {name: kind for kind, name in sorted(classes.items(), key=lambda item: -len(item[0]))}
    return dict(sorted((kind, name) for name, kind in kinds.items()))


def _transformers(kind: str, narrow: bool, shallow: bool, attention: str) -> nn.Module:
    import transformers

    default = transformers.AutoConfig.for_model(kind)
    config = type(default).from_dict(_shrunk(default.to_dict(), narrow, shallow))
    options = {"attn_implementation": "eager"} if attention == "eager" else {}
    return _random(lambda: getattr(transformers, _classes()[kind])._from_config(config, **options))


def _shrunk(fields: dict[str, Any], narrow: bool, shallow: bool) -> dict[str, Any]:
    depths = {n for key, n in fields.items() if _DEPTH.fullmatch(str(key)) and type(n) is int and n > 2}
    staged = any(isinstance(fields.get(key), (list, tuple)) for key in ("depths", "hidden_sizes"))

    def shrink(key: str, value: Any) -> Any:
        if key == "per_layer_config" and shallow:
            return None
        if isinstance(value, dict):
            return _shrunk(value, narrow, shallow)
        if isinstance(value, (list, tuple)):
            if shallow and len(value) in depths and not staged:  # one entry a layer: keep two kinds
                return [value[0], next((entry for entry in value if entry != value[0]), value[0])]
            if narrow and key == "mrope_section":
                return [2, 3, 3]
            each = key in ("depths", "image_size") or key.endswith("token_id")
            return [shrink(key, entry) for entry in value] if each else value
        if value is None and key in _UNSET:
            return _UNSET[key]
        if type(value) is not int:
            return value
        if _DEPTH.fullmatch(key):
            return min(value, 2) if shallow and not (staged and key == "num_layers") else value
        if not narrow or (staged and key != "image_size"):
            return value
        if re.search("(token_(id|index)|_id)$", key) and value >= 512:
            return 100 + zlib.crc32(str(value).encode()) % 400
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)
        if size == 2 and value == fields.get("num_attention_heads") and "heads" in key:
            return HEADS
        return size if size in (3, HEADS) and value > 1 else min(size, value)

    derived = ("out_features", "out_indices", "stage_names") if depths and not staged else ()
    shrunk = {key: shrink(str(key), value) for key, value in fields.items() if key not in derived}
    if narrow and shrunk.get("mamba_n_heads") == HEADS:
        shrunk["mamba_d_head"] = "auto"
    if "qk_head_dim" in shrunk and "qk_rope_head_dim" in shrunk:  # latent attention derives these
        shrunk["qk_head_dim"] = shrunk["qk_rope_head_dim"] + shrunk["qk_nope_head_dim"]
        if fields.get("head_dim") == fields["qk_rope_head_dim"]:
            shrunk["head_dim"] = shrunk["qk_rope_head_dim"]
    return shrunk


def _transformers_inputs(model: Any) -> Iterator[dict[str, Tensor]]:
    def field(*names: str, default: int) -> Any:
        parts = ("vision_config", "audio_config", "encoder_config")
        configs = [*(getattr(model.config, part, None) for part in parts), model.config]
        return next((x for name in names for c in configs if (x := getattr(c, name, None))), default)

    size = field("image_size", default=128)
    image = (field("num_channels", default=3), *([size] * 2 if isinstance(size, int) else size))
    bins = field(
        "num_mel_bins", "feature_size", "feature_projection_input_dim", "input_feat_per_channel", default=80
    )
    frames = 2 * field("max_source_positions", default=40)
    video = (field("num_frames", default=2), *image)
    shapes = {
        "pixel_values": [image, video],
        "pixel_values_videos": [video],
        "input_values": [(4000,), (1, 4000), (field("max_length", default=80), bins)],
        "input_features": [(80, bins), (bins, frames)],
        "past_values": [(field("context_length", default=64), field("num_input_channels", default=1))],
    }
    takes = inspect.signature(model.forward).parameters
    lengths = {"input_ids": TOKENS, "decoder_input_ids": DECODED}
    text = {name: torch.randint(5, 25, (SEQUENCES, n)) for name, n in lengths.items() if name in takes}
    for name in filter(takes.__contains__, shapes):
        for shape in shapes[name]:
            if torch.Size(shape).numel() < 2e6:
                yield {name: torch.randn(SEQUENCES, *shape), **text}
    if grid := next((name for name in ("grid_thw", "image_grid_thw") if name in takes and not text), None):
        side, frames = field("patch_size", default=14), field("temporal_patch_size", default=1)
        for shape in (3 * frames * side**2,), (3, side, side):  # one image of 4 by 8 patches
            yield {next(iter(takes)): torch.randn(32, *shape), grid: torch.tensor([[1, 4, 8]])}
    yield text


# timm


def _size_rank(name: str) -> tuple[int, str]:
    words = _SMALL_FIRST.split()
    return next((rank for rank, word in enumerate(words) if re.search(word, name)), len(words)), name


def _timm(name: str, options: dict[str, Any], attention: str) -> nn.Module:
    model = _random(partial(import_timm().create_model, name, **options))
    for module in model.modules():
        if attention == "eager" and hasattr(module, "fused_attn"):
            vars(module)["fused_attn"] = False
    return model


def _timm_inputs(model: Any) -> Iterator[dict[str, Tensor]]:
    argument = next(iter(inspect.signature(model.forward).parameters))
    for shape in (3, 96, 96), model.pretrained_cfg["input_size"]:
        yield {argument: torch.randn(SEQUENCES, *shape)}
