"""Lightning, the Trainer and compiled steps on a GPU, with the options that act on a run."""

import pytest
import torch
import transformers

import stabilizer
from tests.bad_steps.runs import ROWS, Weighted, batch_at
from tests.cuda.runs import Run
from tests.integrations import harness

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:stabilizer")]
OPTIONS = {"limit_updates": True, "skip_bad_steps": True, "on_collapse": "rescue"}
FAULTS = {52: "two rows", 65: "nan"}
EXPECTED = [(52, "skipped", "data"), (65, "skipped", "data")]


def batches():
    return [batch_at(step, FAULTS.get(step)) for step in range(80)]


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true"])
def test_lightning(precision, tmp_path):
    module, callback = harness.Module(Weighted()), stabilizer.EntropyCallback(**OPTIONS)
    module.training_step = lambda batch, batch_idx: module.net(**batch)["loss"]
    trainer = harness.trainer(
        callback, accelerator="cuda", devices=1, precision=precision, default_root_dir=tmp_path
    )
    trainer.fit(module, harness.loader(batches()))
    assert [(e.step, e.kind, e.cause) for e in callback.events if e.kind != "limited"] == EXPECTED
    assert callback.latest.loss < 1.5


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_trainer(precision, tmp_path):
    callback = stabilizer.EntropyTrainerCallback(**OPTIONS)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=80,
        learning_rate=0.01,
        per_device_train_batch_size=ROWS,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        save_steps=60,
        disable_tqdm=True,
        **{precision: True},
    )
    rows = [{name: values[i] for name, values in batch.items()} for batch in batches() for i in range(ROWS)]
    transformers.Trainer(Weighted(), arguments, train_dataset=rows, callbacks=[callback]).train()
    assert [(e.step - 1, e.kind, e.cause) for e in callback.events if e.kind != "limited"] == EXPECTED
    assert callback.latest.loss < 1.5


@pytest.mark.real_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model(mode):
    def compiled(run):
        torch.compiler.reset()
        run.forward = torch.compile(run.net, mode=mode)

    run = Run(OPTIONS, faults=FAULTS, prepare=compiled, width=32).train(81)
    assert [event for event in run.events if event[1] != "limited"] == EXPECTED
    assert len(run.monitor.latest.layer_means("entropy")) == 2 and run.held_out_loss < 1.5
    assert not any(run.waits[step] for step in range(71, 80))
