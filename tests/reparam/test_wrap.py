"""What is wrapped, what is skipped, and what is refused."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from stabilizer import merge_reparam, sigma_reparam
from tests.reparam.test_gradients import LAYERS
from tests.reparam.tiny import GPT, assert_same_state, norm_errors, text, train


def wrapped(model):
    return [key.removesuffix("_gamma") for key, _ in model.named_parameters() if key.endswith("_gamma")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_default_keeps_outputs_and_merging_gives_back_the_same_layer(kind, dtype):
    build, shape = LAYERS[kind]
    plain, x = build().to(dtype), torch.randn(shape, dtype=dtype)
    layer = copy.deepcopy(plain)
    assert sigma_reparam(layer) is layer and isinstance(layer, type(plain))
    torch.testing.assert_close(layer(x), plain(x))
    assert merge_reparam(layer) is layer
    assert_same_state(layer, plain)
    assert list(layer.state_dict()) == list(plain.state_dict())
    assert [(type(m), vars(m).keys()) for m in layer.modules()] == [
        (type(m), vars(m).keys()) for m in plain.modules()
    ]


def test_every_projection_of_multihead_attention_is_wrapped():
    assert wrapped(sigma_reparam(nn.MultiheadAttention(8, 2))) == ["in_proj_weight", "out_proj.weight"]
    separate = sigma_reparam(nn.MultiheadAttention(8, 2, kdim=3, vdim=5), gamma=2.0)
    assert wrapped(separate) == ["q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj.weight"]
    assert max(norm_errors(separate)) < 1e-5


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("include", [None, "layers.1"])
def test_the_fused_inference_path_uses_the_effective_weights(include):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    merged = merge_reparam(copy.deepcopy(sigma_reparam(model, gamma=3.0, include=include)))
    x, padding = torch.randn(2, 4, 8), torch.tensor([[False] * 4, [False, False, True, True]])
    with torch.no_grad():
        torch.testing.assert_close(
            model(x, src_key_padding_mask=padding), merged(x, src_key_padding_mask=padding)
        )


def test_include_and_exclude_choose_layers_and_the_user_is_told(caplog):
    with caplog.at_level(logging.INFO, "stabilizer.reparam"):
        model = sigma_reparam(GPT(), include="blocks", exclude=["*.up", "*.down", "blocks.1.out"])
    assert wrapped(model) == ["blocks.0.qkv.weight", "blocks.0.out.weight", "blocks.1.qkv.weight"]
    assert caplog.messages[-1].splitlines() == [
        "σReparam wrapped 3 layers: blocks.*.qkv (2), blocks.0.out",
        "Each γ starts at σ(W), which keeps the outputs.",
        "Skipped:",
        "  embed, position: Embedding is not a linear layer or a convolution",
        "  blocks.*.up (2), blocks.*.down (2), blocks.1.out, head: left out by include or exclude",
    ]


def test_calling_twice_changes_nothing():
    model = sigma_reparam(GPT(), gamma=1.0)
    train(model, torch.optim.AdamW(model.parameters(), 0.01), range(2))
    before, parameters = copy.deepcopy(model), [id(p) for p in model.parameters()]
    assert_same_state(sigma_reparam(model, gamma=2.0), before)
    assert [id(p) for p in model.parameters()] == parameters
    assert_same_state(merge_reparam(merge_reparam(model)), merge_reparam(before))


def test_the_random_state_is_left_alone():
    model = GPT(136, 1)
    state = torch.get_rng_state()
    train(sigma_reparam(model), torch.optim.AdamW(model.parameters()), [0])
    merge_reparam(model)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("tie", ["parameter", "memory", "out of sight"])
def test_a_tied_head_never_corrupts_the_embedding(tie, caplog):
    model = GPT()
    model.head.weight = nn.Parameter(model.embed.weight.data) if tie == "memory" else model.embed.weight
    embedding = model.embed.weight.clone()
    with caplog.at_level(logging.INFO, "stabilizer.reparam"):
        sigma_reparam(model.head if tie == "out of sight" else model, gamma=1.0)
    logits = model(text(0)[:, 1:])
    torch.testing.assert_close(merge_reparam(model)(text(0)[:, 1:]), logits)
    assert model.embed.weight.equal(embedding)
    if tie != "out of sight":
        assert "head: its weight is tied" in caplog.text
        assert model.head.weight.data_ptr() == model.embed.weight.data_ptr()


def test_a_module_that_appears_twice_is_wrapped_once():
    layer = nn.Linear(4, 4)
    assert wrapped(sigma_reparam(nn.Sequential(layer, layer))) == ["0.weight"]


def test_weights_that_something_else_computes_are_skipped(caplog):
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(3)])
    parametrizations.spectral_norm(model[0])
    prune.l1_unstructured(model[1], "weight", 0.5)
    with caplog.at_level(logging.INFO, "stabilizer.reparam"):
        assert wrapped(sigma_reparam(model)) == ["2.weight"]
    assert "* (2): its weight is already computed" in caplog.text


def with_weight(weight):
    layer = nn.Linear(4, 4)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def test_every_problem_is_named_at_once_and_nothing_is_changed():
    layers = {
        "good": nn.Linear(4, 4),
        "meta": nn.Linear(4, 4, device="meta"),
        "lazy": nn.LazyLinear(4),
        "int8": with_weight(torch.ones(4, 4, dtype=torch.int8)),
        "fp8": with_weight(torch.ones(4, 4).to(torch.float8_e4m3fn)),
        "flat": with_weight(torch.ones(8)),
        "nan": with_weight(torch.full((4, 4), torch.nan)),
    }
    model = nn.ModuleDict(layers)
    with pytest.raises(ValueError, match="changed nothing") as error:
        sigma_reparam(model)
    for words in [
        "meta: the weight is on the meta device; materialise it, initialise or load it, then wrap",
        "lazy: the weight is lazy",
        "int8: the weight is quantised",
        "fp8: the weight is quantised",
        "flat: the weight is sharded; load and initialise, then wrap, then shard",
        "nan: the weight holds NaN",
    ]:
        assert words in str(error.value)
    assert type(model["good"]) is nn.Linear and not wrapped(model)
    assert wrapped(sigma_reparam(model, include="good")) == ["good.weight"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *[
            ({"gamma": bad}, "gamma must be a positive number")
            for bad in (0, -1, torch.nan, torch.inf, "1", True)
        ],
        ({"include": "block"}, "matches no module"),
        ({"include": "embed"}, "no layer to wrap"),
        ({"exclude": "*"}, "no layer to wrap"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ValueError, match=words):
        sigma_reparam(GPT(), **options)


def test_things_that_are_not_models():
    with pytest.raises(TypeError, match="not OrderedDict"):
        sigma_reparam(GPT().state_dict())
    with pytest.raises(TypeError, match=r"torch\.load"):
        merge_reparam("model.pt")


WRITES = [
    "nn.init.normal_(layer.weight)",
    "nn.init.xavier_uniform_(layer.weight)",
    "nn.init.orthogonal_(layer.weight)",
    "nn.init.eye_(layer.weight)",
    "layer.reset_parameters()",
    "layer.weight.data.zero_()",
    "layer.weight.data += 1",
    "layer.weight.data = torch.ones(4, 4)",
    "layer.weight.detach()[0] = 1",
    "layer.weight.data.chunk(2)[1].T.mul_(2)",
    "layer.weight = nn.Parameter(torch.ones(4, 4))",
    "layer.weight.requires_grad = False",
]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_computed_weight_is_refused(write):
    layer = sigma_reparam(nn.Linear(4, 4))
    before = copy.deepcopy(layer)
    with pytest.raises(RuntimeError, match="would be lost"):
        exec(write, {"layer": layer, "nn": nn, "torch": torch})
    assert_same_state(layer, before)


def test_copies_of_the_computed_weight_are_ordinary_tensors(tmp_path):
    weight = sigma_reparam(nn.Linear(4, 4)).weight
    torch.save(weight, tmp_path / "weight.pt")
    for other in (weight.clone(), weight * 1, copy.deepcopy(weight), torch.load(tmp_path / "weight.pt")):
        assert type(other) is torch.Tensor and other.equal(weight)
    assert nn.Parameter(weight.detach().clone()).requires_grad
