import math
import shutil
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import stabilizer
from tests.integrations.harness import assert_identical, scripted
from tests.integrations.loops import Run
from tests.models import batches, nothing_attached


def trainer(folder, *callbacks, kind=Trainer, **options):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=16, n_layer=1, n_head=2))
    defaults = {
        "max_steps": 6,
        "gradient_accumulation_steps": 2,
        "per_device_train_batch_size": 2,
        "save_steps": 4,
        "logging_steps": 2,
    }
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **defaults | options)
    data = [{"input_ids": row, "labels": row} for row in batches(1, size=24)[0]]
    return kind(model, arguments, train_dataset=data, callbacks=list(callbacks))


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
    assert callback.latest.loss == pytest.approx(own[6]["loss"])


def test_history_and_events_survive_a_resume(tmp_path):
    first, second = (stabilizer.EntropyTrainerCallback(every_n_steps=2) for _ in range(2))
    with scripted(99, 2):
        trainer(tmp_path, first).train()
        trainer(tmp_path, second).train(str(tmp_path / "checkpoint-4"))
    assert second.events == first.events != []
    assert second._monitor.state_dict()["detector"] == {"steps": [1, 2, 4, 6]}


def test_an_exception_leaves_nothing_attached(tmp_path):
    class Fail(TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            raise RuntimeError("out of memory")

    with pytest.raises(RuntimeError):
        trainer(tmp_path, stabilizer.EntropyTrainerCallback(), Fail()).train()
    assert nothing_attached()


@pytest.mark.parametrize("accumulated", [1, 3])
def test_the_loss_is_that_of_every_step_whatever_the_trainer_logs(accumulated, tmp_path):
    class Doubling(Trainer):  # so that the model's own output is not the loss
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    options = {"kind": Doubling, "gradient_accumulation_steps": accumulated}
    (every := trainer(tmp_path, logging_steps=1, **options)).train()
    callback = stabilizer.EntropyTrainerCallback(every_n_steps=3)
    trainer(tmp_path, callback, logging_steps=500, **options).train()
    losses = [entry["loss"] for entry in every.state.log_history if "loss" in entry]
    assert callback.latest.loss == pytest.approx(sum(losses[3:6]) / 3)


def test_a_nan_loss_is_seen_through_the_trainers_filter(tmp_path):
    class Broken(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + (math.nan if self.state.global_step else 0)

    callback = stabilizer.EntropyTrainerCallback(every_n_steps=1)
    trainer(tmp_path, callback, kind=Broken, logging_nan_inf_filter=True, max_steps=14).train()
    assert math.isnan(callback.latest.loss) and "NaN" in callback.events[0].message


@pytest.mark.parametrize("saved_at", [16, 20], ids=["between onset and alarm", "after the rescue"])
def test_a_rescue_carries_on_from_a_checkpoint(saved_at, tmp_path):
    whole = Run(tmp_path / "first", {"on_collapse": "rescue"}).trainer(save_strategy="steps", save_steps=4)
    moved = shutil.move(tmp_path / f"first/checkpoint-{saved_at}", tmp_path / "moved")
    resumed = Run(tmp_path / "second", {"on_collapse": "rescue"}).trainer(str(moved))
    assert resumed.watcher.events == whole.watcher.events and resumed.kinds[-1] == "rescued"
    assert_identical(resumed.net, whole.net)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_stop_neither_adds_to_the_users_checkpoints_nor_rotates_them_out(strategy, tmp_path):
    run = Run(tmp_path, {"on_collapse": "stop"})
    run.trainer(save_strategy=strategy, save_steps=9, save_total_limit=1)
    assert run.hugging_face.state.global_step == 18
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-9"] * (strategy == "steps")
    assert (run.hugging_face.args.output_dir, run.hugging_face.args.save_strategy) == (
        str(tmp_path),
        strategy,
    )


def test_a_stop_does_not_make_the_collapsed_model_the_best(tmp_path):
    options = {
        "save_strategy": "best",
        "eval_strategy": "steps",
        "eval_steps": 18,
        "metric_for_best_model": "loss",
    }
    with mock.patch.object(Trainer, "evaluate", return_value={"eval_loss": 1.0}):
        Run(tmp_path, {"on_collapse": "stop"}).trainer(**options)
    assert not list(tmp_path.glob("checkpoint-*"))


def test_log_history_keeps_the_layers_of_its_last_entries_only(tmp_path):
    with mock.patch("stabilizer.integrations.huggingface._MAX_DETAILED_ENTRIES", 3):
        history = Run(tmp_path, {}).trainer().hugging_face.state.log_history
    assert [entry["step"] for entry in history if "attention_entropy/net.blocks.0.attn" in entry] == [
        20,
        22,
        24,
    ]
    assert sum("stabilizer/normalized_entropy" in entry for entry in history) == 13


def test_two_callbacks_keep_their_own_state_and_leave_the_trainer_as_it_was(tmp_path):
    def callbacks():
        return [stabilizer.EntropyTrainerCallback(every_n_steps=n) for n in (2, 3)]

    with scripted(99, 2, 3):
        trainer(tmp_path, *callbacks()).train()
        (second := trainer(tmp_path, *(pair := callbacks()))).train(str(tmp_path / "checkpoint-4"))
    assert [[event.step for event in callback.events] for callback in pair] == [[2], [3]]
    assert "training_step" not in vars(second)


def test_after_a_crash_a_run_without_the_callback_is_not_watched_or_limited(tmp_path):
    class Fail(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise RuntimeError("out of memory")

    callback = stabilizer.EntropyTrainerCallback(every_n_steps=1, max_lr=1e-9)
    with pytest.raises(RuntimeError):
        (crashed := trainer(tmp_path, callback, Fail())).train()
    crashed.remove_callback(callback), crashed.remove_callback(Fail)
    before = crashed.model.lm_head.weight.detach().clone()
    crashed.train()
    assert callback.latest.step == 1 and "training_step" not in vars(crashed)
    assert (crashed.model.lm_head.weight - before).abs().max() > 1e-5
