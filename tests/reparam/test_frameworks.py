"""σReparam inside the optimizer, set up in Lightning and in the Trainer as the manual says."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import stabilizer
from tests.integrations.harness import Module, assert_identical, fit, loader, trainer
from tests.integrations.loops import Run
from tests.models import Tiny, batches


class Inside(Module):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(stabilizer.decay_groups(self, weight_decay=0.1), 0.01, eps=1e-5)
        if self.inside:
            stabilizer.sigma_reparam(self, optimizer=optimizer, gamma=1.0)
        return optimizer


def module(inside=True):
    built = Inside(Tiny() if inside else stabilizer.sigma_reparam(Tiny(), gamma=1.0))
    built.inside = inside
    return built


@pytest.mark.parametrize("accumulated", [1, 2])
def test_lightning_trains_as_with_the_wrapper_and_resumes_exactly(accumulated, tmp_path):
    options = {"count": 4, "max_epochs": 2, "accumulate_grad_batches": accumulated}
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = fit(saver, build=module, enable_checkpointing=True, **options)
    wrapped = stabilizer.merge_reparam(fit(build=lambda: module(inside=False), **options))
    torch.testing.assert_close(whole.state_dict(), wrapped.state_dict(), atol=1e-4, rtol=0)
    assert_identical(fit(build=module, ckpt_path=tmp_path / "epoch=0.ckpt", **options), whole)


@pytest.mark.parametrize("how", ["a second fit", "a plain checkpoint"])
def test_gamma_does_not_reset_weights_that_lightning_goes_on_with(how, tmp_path):
    def plain():
        (built := module()).inside = False
        return built

    first = fit(build=module if how == "a second fit" else plain, count=30)
    before = torch.linalg.matrix_norm(first.net.blocks[0].attn.qkv.weight, 2).item()
    first.trainer.save_checkpoint(path := tmp_path / "first.ckpt")
    second, resume, steps = (first, None, 2) if how == "a second fit" else (module(), path, 32)
    trainer(max_steps=steps, max_epochs=-1).fit(second, loader(batches(2)), ckpt_path=resume)
    after = torch.linalg.matrix_norm(second.net.blocks[0].attn.qkv.weight, 2).item()
    assert abs(before - 1) > 0.05 and after == pytest.approx(before, abs=0.021)


def test_the_trainer_holds_the_norms_and_resumes_exactly(tmp_path):
    def train(resume=None):
        run = Run(tmp_path, None, collapses=False)
        stabilizer.sigma_reparam(run.net, optimizer=run.optimizer, gamma=0.1)
        return run.trainer(resume, save_strategy="steps", save_steps=12).net

    whole = train()
    assert torch.linalg.matrix_norm(whole.head.weight, 2) < 0.1 + 24 * 0.01  # γ moves by the rate at most
    assert_identical(train(str(tmp_path / "checkpoint-12")), whole)
