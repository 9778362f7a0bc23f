import copy
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn

from stabilizer import merge_reparam, sigma_reparam
from tests.integrations.harness import loader, trainer
from tests.models import needs_torchscript
from tests.reparam.tiny import GPT, assert_same_state, loss_of, norm_errors, text, train

IDS = text(0)[:, 1:]


def trained(width=16, steps=3):
    model = sigma_reparam(GPT(width, 1), gamma=1.0)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    return train(model, optimizer, range(steps)), optimizer


@pytest.mark.parametrize("width", [16, 136])
def test_a_wrapped_checkpoint_resumes_bit_for_bit(width, tmp_path, either_path):
    model, optimizer = trained(width)
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "run.pt")
    resumed, other = trained(width, steps=1)
    for target, state in zip((resumed, other), torch.load(tmp_path / "run.pt"), strict=True):
        target.load_state_dict(state)
    assert_same_state(train(resumed, other, range(3, 5)), train(model, optimizer, range(3, 5)))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_plain_checkpoint_gives_the_same_outputs(dtype, assign):
    plain, model = GPT(16, 1).to(dtype), trained()[0]
    nn.init.zeros_(plain.blocks[0].down.weight)
    state = {key: value.float() if assign else value for key, value in plain.state_dict().items()}
    model.load_state_dict(state, assign=assign)
    assert list(state) == list(plain.state_dict())
    torch.testing.assert_close(model(IDS), plain.float()(IDS))


@pytest.mark.parametrize("kind", ["plain", "without a subspace"])
def test_large_weights_load_without_their_subspace_and_merge_without_a_trace(kind):
    source, (model, optimizer) = trained(136, steps=0)[0], trained(136, steps=1)
    state = {key: value for key, value in source.state_dict().items() if not key.endswith("_leaders")}
    assert len(state) < len(source.state_dict())
    model.load_state_dict(merge_reparam(source.state_dict()) if kind == "plain" else state)
    torch.testing.assert_close(model(IDS), source(IDS))
    optimizer.param_groups[0]["lr"] = 1e-4
    assert max(norm_errors(train(model, optimizer, [0]))) < 0.005
    assert list(merge_reparam(model).state_dict()) == list(GPT(136, 1).state_dict())
    assert not list(model.buffers()) and not hasattr(model.head, "weight_leaders")


def test_a_plain_model_that_is_given_a_wrapped_checkpoint_names_the_remedy():
    wrapped, plain = trained()[0], GPT(16, 1)
    with pytest.raises(RuntimeError, match="needs_stabilizer_merge_reparam"):
        plain.load_state_dict(wrapped.state_dict())
    plain.load_state_dict(merge_reparam(wrapped.state_dict()))
    torch.testing.assert_close(plain(IDS), wrapped(IDS))


def test_a_plain_checkpoint_of_another_shape_is_refused():
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        sigma_reparam(nn.Linear(4, 4)).load_state_dict(nn.Linear(5, 4).state_dict(), strict=False)


@pytest.mark.parametrize("how", ["deepcopy", "torch.save"])
def test_a_copy_trains_and_merges_on_its_own(how, tmp_path):
    model = trained()[0]
    torch.save(model, tmp_path / "model.pt")
    twin = (
        copy.deepcopy(model) if how == "deepcopy" else torch.load(tmp_path / "model.pt", weights_only=False)
    )
    for each in (twin, model):
        train(each, torch.optim.AdamW(each.parameters(), 0.02), range(2))
    assert_same_state(twin, model)
    logits = model(IDS)
    torch.testing.assert_close(merge_reparam(twin)(IDS), logits)
    assert model(IDS).equal(logits)


def test_a_state_dict_on_disk_merges_like_the_model(tmp_path):
    model = trained()[0]
    torch.save({"epoch": 3, "state_dict": model.state_dict()}, tmp_path / "run.ckpt")
    checkpoint = torch.load(tmp_path / "run.ckpt")
    merged = merge_reparam(checkpoint)
    assert_same_state(checkpoint["state_dict"], model)
    assert merged["epoch"] == 3 and list(merged["state_dict"]) == list(GPT(16, 1).state_dict())
    assert_same_state(merged["state_dict"], merge_reparam(model))


@pytest.mark.parametrize("lost", ["head.weight_u", "head.weight_raw"])
def test_half_a_state_dict_is_refused(lost):
    state = trained(steps=0)[0].state_dict()
    del state[lost]
    with pytest.raises(ValueError, match=f"lacks '{lost}'"):
        merge_reparam(state)


def fixture_model():
    layers = {"linear": nn.Linear(6, 4), "zero": nn.Linear(4, 4), "conv": nn.Conv1d(4, 4, 2, groups=2)}
    return nn.ModuleDict({**layers, "attention": nn.MultiheadAttention(4, 2)})


def fixture_output(model, x):
    x = model["linear"](x)
    x = model["conv"]((x + model["zero"](x)).T).T
    return model["attention"](x, x, x)[0]


def test_the_checkpoint_of_the_first_release_still_loads():
    """Never write this file again: it stands for the checkpoints that users already have."""
    saved = torch.load(Path(__file__).parent / "fixtures" / "wrapped-format-1.pt")
    model, plain = sigma_reparam(fixture_model()), fixture_model()
    model.load_state_dict(saved["state_dict"])
    plain.load_state_dict(merge_reparam(saved["state_dict"]))
    for each in (model, plain):
        torch.testing.assert_close(fixture_output(each, saved["input"]), saved["output"])
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(saved["optimizer"])
    assert all(optimizer.state[p]["exp_avg"].shape == p.shape for p in model.parameters())


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = sigma_reparam(GPT(16, 1), gamma=1.0)
        self.errors = []

    def training_step(self, ids):
        return loss_of(self.net, ids)

    def validation_step(self, ids):
        self.errors += norm_errors(self.net)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.03)


def fit(*callbacks, ckpt_path=None, **options):
    torch.manual_seed(0)
    module, data = Lit(), [text(step) for step in range(5)]
    trainer(*callbacks, **options).fit(module, loader(data), loader(data[:1]), ckpt_path=ckpt_path)
    return module


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_bit_for_bit(tmp_path):
    saver = ModelCheckpoint(tmp_path)
    half = fit(saver, enable_checkpointing=True)
    assert Lit.load_from_checkpoint(saver.best_model_path).net(IDS).equal(half.net(IDS))
    assert_same_state(fit(max_epochs=2, ckpt_path=saver.best_model_path), fit(max_epochs=2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use_buffers", [True, False])
def test_lightning_weight_averaging(use_buffers, tmp_path, either_path):
    saver = ModelCheckpoint(tmp_path)
    module = fit(WeightAveraging(use_buffers=use_buffers), saver, enable_checkpointing=True, max_epochs=3)
    assert max(module.errors) < 0.02
    assert max(norm_errors(module.eval())) < 0.02
    assert max(norm_errors(Lit.load_from_checkpoint(saver.best_model_path))) < 0.02
    unaveraged = torch.load(saver.best_model_path)["current_model_state"]
    assert_same_state(unaveraged, fit(max_epochs=3))


@pytest.mark.filterwarnings("ignore")
def test_graph_exports_hold_the_effective_weights():
    model, x = sigma_reparam(nn.Sequential(nn.Linear(4, 3)), gamma=2.0).eval(), torch.randn(2, 4)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    assert model.to("meta")(x.to("meta")).shape == (2, 3)


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_torchscript_traces_the_effective_weights_and_scripting_is_refused():
    model, x = sigma_reparam(nn.Sequential(nn.Linear(4, 3)), gamma=2.0).eval(), torch.randn(2, 4)
    torch.testing.assert_close(torch.jit.trace(model, x)(2 * x), model(2 * x))
    with pytest.raises(RuntimeError, match="Call merge_reparam"):
        torch.jit.script(model)
