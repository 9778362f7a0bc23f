import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stabilizer
from tests.integrations.harness import assert_identical, fit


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
    assert "custom_scalars__config__" in logs.Tags()["tensors"]
    assert not any("head_entropy" in tag for tag in logs.Tags()["scalars"])
    assert "attention_max_logit/net.blocks.0.attn" in (tmp_path / "table/version_0/metrics.csv").read_text()
