import io

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stabilizer
from tests.integrations.harness import Module, Training, assert_identical, fit, loader, scripted, trainer
from tests.models import Tiny, batches, nothing_attached


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_training_is_bit_identical_with_dropout(precision):
    plain = fit(precision=precision)
    state = torch.get_rng_state()
    callback = stabilizer.EntropyCallback(every_n_steps=1)
    assert_identical(fit(callback, precision=precision), plain)
    assert torch.equal(torch.get_rng_state(), state)
    assert list(callback.latest.layers) == ["net.blocks.0.attn", "net.blocks.1.attn"]


def test_every_logger_gets_scalars_and_tensorboard_gets_more(tmp_path):
    board, table = TensorBoardLogger(tmp_path, "board"), CSVLogger(tmp_path, "table")
    callback = stabilizer.EntropyCallback(every_n_steps=5)
    fit(callback, logger=[board, table])
    logs = EventAccumulator(board.log_dir).Reload()
    curve = logs.Scalars("attention_entropy/net.blocks.1.attn")
    assert [point.step for point in curve] == [0, 5, 10]
    assert curve[-1].value == pytest.approx(callback.latest.layers["net.blocks.1.attn"].entropy.mean().item())
    own = [point.value for point in logs.Scalars("own_loss")]
    assert logs.Scalars("stabilizer/loss")[-1].value == pytest.approx(sum(own[6:11]) / 5)
    assert logs.Tags()["images"] == ["stabilizer/heads"]
    picture = Image.open(io.BytesIO(logs.Images("stabilizer/heads")[0].encoded_image_string))
    key = [picture.getpixel((x, picture.height - 60)) for x in (13, 490)]
    assert key == [(140, 20, 30), (40, 90, 160)]  # from saturated to uniform
    assert "custom_scalars__config__" in logs.Tags()["tensors"]
    assert not any("head_entropy" in tag for tag in logs.Tags()["scalars"])
    assert "attention_max_logit/net.blocks.0.attn" in (tmp_path / "table/version_0/metrics.csv").read_text()


def curves(logger):
    logs = EventAccumulator(logger.log_dir).Reload()
    return {tag: {p.step: p.value for p in logs.Scalars(tag)} for tag in logs.Tags()["scalars"]}


def test_training_is_bit_identical_under_fp16_loss_scaling():
    def options():
        return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))}

    callback = stabilizer.EntropyCallback(every_n_steps=1)
    assert_identical(fit(callback, **options()), fit(**options()))
    assert callback.latest.layers["net.blocks.0.attn"].entropy.isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_training_is_unchanged_on_cuda(precision):
    options = {"accelerator": "cuda", "devices": 1, "precision": precision}
    callback = stabilizer.EntropyCallback(every_n_steps=1)
    torch.testing.assert_close(fit(callback, **options).state_dict(), fit(**options).state_dict())
    assert callback.latest.layers["net.blocks.0.attn"].entropy.isfinite().all()


def test_the_pytorch_lightning_package_works_too(tmp_path):
    class Old(Training, pytorch_lightning.LightningModule):
        pass

    logger = pytorch_lightning.loggers.TensorBoardLogger(tmp_path)
    fit(stabilizer.EntropyCallback(), build=Old, package=pytorch_lightning, logger=logger)
    assert list(curves(logger)["attention_entropy/net.blocks.0.attn"]) == [0, 10]
    assert EventAccumulator(logger.log_dir).Reload().Tags()["images"]


def test_accumulated_batches_are_one_sample_at_the_users_own_step(tmp_path):
    def run(data, name, **options):
        torch.manual_seed(0)
        logger = TensorBoardLogger(tmp_path, name)
        trainer(stabilizer.EntropyCallback(2), logger=logger, **options).fit(Module(Tiny()), loader(data))
        return curves(logger)

    halves = batches(10)
    accumulated = run(halves, "halves", accumulate_grad_batches=2)
    whole = run([torch.cat(halves[i : i + 2]) for i in range(0, 10, 2)], "whole")
    assert list(accumulated["own_loss"]) == [0, 1, 2, 3, 4]
    for tag in ("attention_entropy/net.blocks.1.attn", "stabilizer/loss"):
        assert list(accumulated[tag]) == [0, 2, 4]
        assert accumulated[tag] == pytest.approx(whole[tag], abs=1e-4)


def test_manual_optimisation_with_two_optimizers(tmp_path):
    class Manual(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.net.blocks, self.net.head)]

    logger = TensorBoardLogger(tmp_path)
    watched = fit(stabilizer.EntropyCallback(1), build=Manual, count=3, max_epochs=2, logger=logger)
    logged = curves(logger)
    assert list(logged["attention_entropy/net.blocks.0.attn"]) == list(logged["own_loss"]) == list(range(6))
    assert "stabilizer/loss" not in logged  # the module returns none
    assert_identical(watched, fit(build=Manual, count=3, max_epochs=2))


def test_the_logged_rate_is_the_one_that_the_step_used():
    class Scheduled(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}
            ]

    callback = stabilizer.EntropyCallback(3)
    fit(callback, build=Scheduled, count=4)
    assert callback.latest.lr == pytest.approx(0.01 / 8)


def test_early_stopping_and_checkpointing_can_monitor_entropy(tmp_path):
    tag = "stabilizer/normalized_entropy"
    callback, best = stabilizer.EntropyCallback(2), ModelCheckpoint(tmp_path, monitor=tag, mode="min")
    stopping = EarlyStopping(tag, mode="max", divergence_threshold=1.0)
    module = fit(callback, best, stopping, count=3, max_epochs=5, enable_checkpointing=True)
    assert module.trainer.global_step == 3
    heads = torch.cat([stats.normalized_entropy for stats in callback.latest.layers.values()])
    assert best.best_model_score.item() == pytest.approx(heads.mean().item())


def test_a_resumed_run_has_the_history_and_events_of_an_unbroken_one(tmp_path):
    def build():
        return Module(Tiny())

    whole, first, second = (stabilizer.EntropyCallback(4) for _ in range(3))
    with scripted(99, 4):
        fit(whole, build=build, count=6, max_epochs=2)
        fit(first, build=build, count=6).trainer.save_checkpoint(tmp_path / "half.ckpt")
        fit(second, build=build, count=6, max_epochs=2, ckpt_path=tmp_path / "half.ckpt")
    assert [event.step for event in second.events] == [4]
    assert second.state_dict() | {"log_id": 0} == whole.state_dict() | {"log_id": 0}


def test_a_callback_used_again_starts_afresh():
    callback = stabilizer.EntropyCallback(2)
    with scripted(99, 2):
        fit(callback, count=3)
        fit(callback, count=2)
    assert callback.events == []


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_leaves_nothing_attached(error):
    class Failing(Module):
        def on_after_backward(self):
            raise error

    with pytest.raises((error, SystemExit)):
        fit(stabilizer.EntropyCallback(), build=Failing)
    assert nothing_attached()


def test_a_failing_logger_neither_ends_training_nor_silences_the_others(tmp_path):
    class Broken(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if "stabilizer/loss" in metrics:
                raise OSError("disk full")

    logger = TensorBoardLogger(tmp_path)
    with pytest.warns(match="could not log its scalars.*disk full"):
        fit(stabilizer.EntropyCallback(), logger=[Broken(tmp_path, "broken"), logger])
    assert list(curves(logger)["stabilizer/loss"]) == [0, 10]


def test_heads_and_spectral_norms_on_request(tmp_path):
    logger, callback = (
        TensorBoardLogger(tmp_path),
        stabilizer.EntropyCallback(log_heads=True, log_spectral_norms=True),
    )
    module = fit(callback, count=1, logger=logger)
    logged = curves(logger)
    head = callback.latest.layers["net.blocks.0.attn"].entropy[1].item()
    assert logged["attention_head_entropy/net.blocks.0.attn/1"][0] == pytest.approx(head)
    norm = torch.linalg.matrix_norm(module.net.head.weight, 2).item()
    assert logged["spectral_norm/net.head"][0] == pytest.approx(norm, rel=0.01)


@pytest.mark.parametrize("options", [{"every_n_steps": 0}, {"every_n_steps": 2.5}, {"on_collapse": "halt"}])
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        stabilizer.EntropyCallback(**options)


def test_skipped_batches_keep_manual_steps_in_line_with_the_users(tmp_path):
    class Skipping(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    logger = TensorBoardLogger(tmp_path)
    fit(stabilizer.EntropyCallback(1), build=Skipping, count=4, max_epochs=3, logger=logger)
    assert list(curves(logger)["stabilizer/loss"]) == list(curves(logger)["own_loss"]) == list(range(6))


def test_two_callbacks_keep_their_own_state_in_any_order(tmp_path):
    def callbacks():
        return [stabilizer.EntropyCallback(n, include=f"net.blocks.{n - 2}") for n in (2, 3)]

    with scripted(99, 2, 3):
        fit(*callbacks(), count=5).trainer.save_checkpoint(tmp_path / "both.ckpt")
        fit(*reversed(pair := callbacks()), count=5, max_epochs=2, ckpt_path=tmp_path / "both.ckpt")
    assert [[event.step for event in callback.events] for callback in pair] == [[2], [3]]
    assert [list(callback.latest.layers) for callback in pair] == [
        ["net.blocks.0.attn"],
        ["net.blocks.1.attn"],
    ]
    assert nothing_attached()


def test_a_lone_callback_finds_its_state_under_other_options(tmp_path):
    with scripted(99, 2):
        fit(stabilizer.EntropyCallback(2), count=4).trainer.save_checkpoint(tmp_path / "one.ckpt")
        callback = stabilizer.EntropyCallback(5, include="net")
        fit(callback, count=4, max_epochs=2, ckpt_path=tmp_path / "one.ckpt")
    assert [event.step for event in callback.events] == [2]
