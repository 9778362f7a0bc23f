import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import stabilizer
from tests.integrations.harness import assert_identical, scripted
from tests.models import batches, nothing_attached


def trainer(folder, *callbacks, **options):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=16, n_layer=1, n_head=2))
    defaults = {
        "max_steps": 6,
        "gradient_accumulation_steps": 2,
        "per_device_train_batch_size": 2,
        "save_steps": 4,
    }
    arguments = TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, logging_steps=2, **defaults | options
    )
    data = [{"input_ids": row, "labels": row} for row in batches(1, size=24)[0]]
    return Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_is_bit_identical_and_steps_line_up(checkpointing, tmp_path):
    plain = trainer(tmp_path / "plain", gradient_checkpointing=checkpointing)
    plain.train()
    callback = stabilizer.EntropyTrainerCallback(every_n_steps=2)
    watched = trainer(tmp_path / "watched", callback, gradient_checkpointing=checkpointing)
    watched.train()
    assert_identical(watched.model, plain.model)
    logs = EventAccumulator(str(next(tmp_path.glob("watched/runs/stabilizer-*")))).Reload()
    assert [point.step for point in logs.Scalars("attention_entropy/transformer.h.0.attn")] == [1, 2, 4, 6]
    own = {entry["step"]: entry for entry in watched.state.log_history if "loss" in entry}
    assert callback.latest.lr == pytest.approx(own[6]["learning_rate"])
    assert callback.latest.loss == pytest.approx(own[4]["loss"])


def test_history_and_events_survive_a_resume(tmp_path):
    first, second = (stabilizer.EntropyTrainerCallback(every_n_steps=2) for _ in range(2))
    with scripted(99, 2):
        trainer(tmp_path, first).train()
        trainer(tmp_path, second).train(str(tmp_path / "checkpoint-4"))
    assert second.events == first.events != []
    assert second._monitor.state_dict()["detector"] == {"steps": [1, 2, 4, 6]}


def test_after_an_exception_the_next_module_call_detaches(tmp_path):
    class Fail(TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            raise RuntimeError("out of memory")

    with pytest.raises(RuntimeError):
        trainer(tmp_path, stabilizer.EntropyTrainerCallback(), Fail()).train()
    torch.nn.Identity()(0)
    assert nothing_attached()
