"""A replay finds a spike's cause and its rows, keeps the batch where asked, and changes nothing."""

import math
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.loggers import CSVLogger

import stabilizer
from stabilizer.bad_steps.batches import BatchKeeper, HeldBatch, Suspect
from stabilizer.bad_steps.cause import Experiment
from stabilizer.recipes.benchmarks.detection.models import decoder
from stabilizer.records import StepReading
from tests.bad_steps.runs import Run, Weighted, assert_same, batch_at, streak

pytestmark = pytest.mark.filterwarnings("error:stabilizer")
SKIP = {"skip_bad_steps": True}
OPTIONS = pytest.mark.parametrize(("options", "kind"), [({}, "spike"), (SKIP, "skipped")])


@pytest.fixture(params=["at once", "a step later, as on a GPU"])
def arrival(request, monkeypatch):
    arrived = BatchKeeper._arrived

    def late(keeper, held, *, wait):
        return arrived(held, wait=wait) if wait or held is not keeper._pending[-1] else None

    if request.param != "at once":
        monkeypatch.setattr(BatchKeeper, "_arrived", late)


def once(run, module, change):
    """Change a module's output in the real pass of step 52 only."""
    seen = []

    def hook(_, __, output):
        is_first = run.step == 52 and not seen
        seen.extend([True] * is_first)
        return change(output) if is_first else None

    module.register_forward_hook(hook)
    return run


@OPTIONS
def test_bad_data(options, kind, arrival):
    run = Run({52: "two rows"}, options).plain(61)
    assert run.events == [(52, kind, "data")]
    assert "in rows 2, 9, counting from 0" in run.monitor.events[0].message


@OPTIONS
def test_damaged_weights(options, kind, arrival):
    run = Run((), options).plain(61, spoil=lambda run: run.step == 51 and run.net.head.weight.data.neg_())
    assert run.events[0] == (52, kind, "weights")


@pytest.mark.parametrize("change", [torch.neg, lambda x: x * math.inf])
def test_a_forward_pass_that_does_not_repeat(change, arrival):
    run = Run((), SKIP, net=partial(Weighted, dropout=0.1))
    assert once(run, run.net.head, change).plain(61).events == [(52, "skipped", "not_reproducible")]


def test_once_that_step_has_changed_the_weights_it_gets_no_cause():
    run = Run((), {})
    assert once(run, run.net.head, torch.neg).plain(61).events == [(52, "spike", None)]
    assert "the weights have changed since" in run.monitor.events[0].message


@pytest.mark.parametrize("factor", [1e3, math.nan])
def test_a_gradient_that_does_not_repeat(factor, arrival):
    run = Run((), SKIP).plain(61, spoil=lambda run: run.step == 52 and run.net.head.weight.grad.mul_(factor))
    assert run.events == [(52, "skipped", "not_reproducible")]


@pytest.mark.parametrize("root", [0.0, 1e-8])
def test_a_batch_with_a_usual_loss_and_a_bad_gradient(root):
    class Rooted(Weighted):
        def forward(self, tokens, weights):
            zero = self.head.bias[0] - self.head.bias[0].detach()
            return {
                "loss": super().forward(tokens, weights.clamp_max(1))["loss"]
                + (zero + (weights < 2) + root).sqrt().mean()
                - 1
            }

    run = Run({52: "two rows"}, SKIP, net=Rooted).plain(61)
    assert run.events == [(52, "skipped", "data")] and "rows 2, 9," in run.monitor.events[0].message


def test_randomness_in_the_loss_is_the_same_in_the_replay():
    class Unlucky(Weighted):
        def forward(self, tokens, weights):
            return super().forward(tokens, weights * (5 if torch.rand(()) + random.random() > 1.99 else 1))

    def draw_badly(run):
        if run.step == 51:
            random.seed(next(s for s in range(10**4) if random.Random(s).random() > 0.995))
            torch.manual_seed(
                next(s for s in range(10**4) if torch.rand((), generator=torch.manual_seed(s)) > 0.995)
            )

    random.seed(0)
    assert Run((), SKIP, net=Unlucky).plain(61, spoil=draw_badly).events == [(52, "skipped", "data")]


@OPTIONS
def test_without_a_replay_there_is_no_cause(options, kind):
    assert Run({52: "random"}, options).plain(61, replays=False).events == [(52, kind, None)]


def test_a_loss_function_that_fails_gives_no_cause_and_says_why():
    run = Run({52: "random"}, {}).plain(0, close=False)
    run.monitor._bad_steps._loss_fn = lambda batch: run.loss_of(batch).item()
    assert run.plain(61).events == [(52, "spike", None)]
    assert "returned float, and not a tensor" in run.monitor.events[0].message


def test_a_buffer_that_the_loop_fills_again_is_not_taken_for_the_batch():
    keeper, buffer = BatchKeeper(10**6), torch.zeros(3)
    for step in range(30):
        keeper.hold(buffer, sum)
        buffer.add_(1)
        keeper.end_step(step, 9.0 if step == 25 else 1.0, None)
        assert list(keeper.suspects(wait=True)) == []


def test_nor_is_an_array_that_it_fills_again():
    run, buffer = Run(), batch_at(0)["tokens"].numpy()
    loss_of = lambda array: run.net(torch.tensor(array), torch.ones(1))["loss"]  # noqa: E731
    monitor = stabilizer.AttentionMonitor(run.net, optimizer=run.optimizer, loss_fn=loss_of, **SKIP)
    for step in range(81):
        buffer[:] = batch_at(step, "random" if 55 <= step < 75 else None)["tokens"]
        with monitor.watch(step, batch=buffer[:]):
            (loss := loss_of(buffer)).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
        monitor.update(step, loss=loss)
    assert [event.cause for event in monitor.events] == [None] and monitor.latest.skipped_steps == 20


def test_an_earlier_batch_that_was_always_hard_does_not_blame_the_weights():
    earlier, held = StepReading(0, 3.0), lambda loss: [HeldBatch(torch.tensor(loss), lambda x: x)]
    suspect = Suspect(StepReading(30, 3.1), 1.0, held(3.1), held(3.0), earlier)
    assert Experiment(Weighted(), suspect, nullcontext, is_sharded=False).cause()[0] is None


def test_rows_without_labels_are_not_blamed_for_another_rows_nan():
    rows = [torch.tensor([[1.0, 1.0], [0.0, 0.0], [value, 1.0], [2.0, 1.0]]) for value in (math.nan, 1.0)]
    bad, good = ([HeldBatch(one, lambda x: x[:, 0].sum() / x[:, 1].sum())] for one in rows)
    suspect = Suspect(StepReading(30, math.nan, True, True), 1.0, bad, good, StepReading(0, 1.0))
    experiment = Experiment(Weighted(), suspect, nullcontext, is_sharded=False)
    assert (experiment.cause()[0], experiment.rows()) == ("data", (0, [2]))


def test_the_trainers_own_loss_function_gets_its_count_of_items(tmp_path):
    def loss_of(outputs, labels, num_items_in_batch):
        return F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch

    rows = torch.cat([batch_at(step, "random" if step == 52 else None)["tokens"] for step in range(60)])
    callback = stabilizer.EntropyTrainerCallback(snapshot_dir=tmp_path / "kept")
    arguments = transformers.TrainingArguments(
        tmp_path, num_train_epochs=1, learning_rate=0.01, gradient_accumulation_steps=2, save_strategy="no",
        train_sampling_strategy="sequential", use_cpu=True, disable_tqdm=True,
    )  # fmt: skip
    transformers.Trainer(
        decoder(vocab=11, layers=1),
        arguments,
        lambda rows: transformers.BatchEncoding(dict.fromkeys(("input_ids", "labels"), torch.stack(rows))),
        list(rows),
        compute_loss_func=loss_of,
        callbacks=[callback],
    ).train()
    assert [(event.step, event.cause) for event in callback.events] == [(53, "data")]
    (path,) = (tmp_path / "kept").iterdir()
    assert torch.equal(torch.load(path)[0]["labels"], rows[52 * 16 :][:8])


def test_the_replay_leaves_training_as_it_was():
    class Stateful(Weighted):
        def __init__(self):
            super().__init__(dropout=0.2)
            self.register_buffer("rows", torch.zeros(()))
            self.calls, self.history = 0, []

        def forward(self, tokens, weights):
            self.rows += len(tokens)
            self.calls += 1
            self.history.append(random.random())
            return super().forward(tokens, weights)

    runs = []
    for options in ({}, None):
        random.seed(0)
        runs.append(Run({52: "random"}, options, net=Stateful).plain(61, parts=2))
    assert_same(*runs)
    assert runs[0].events == [(52, "spike", "data")]
    assert (runs[0].net.calls, runs[0].net.history) == (runs[1].net.calls, runs[1].net.history)


def test_lightning_logs_nothing_of_the_replay_and_its_csv_has_the_spike(tmp_path):
    run = Run({52: "random"}, {}).lightning(61, tmp_path, logger=CSVLogger(tmp_path))
    assert run.events == [(52, "spike", "data")] and run.seen == list(range(61))
    assert_same(run, Run({52: "random"}).plain(61))
    (verdict,) = stabilizer.diagnose(tmp_path)
    assert [(event.step, event.kind, event.cause) for event in verdict.spikes] == run.events
    assert verdict.status == "healthy" and "Bad batches" in verdict.likely_cause


def test_the_trainers_logs_have_the_skipped_steps_once(tmp_path):
    run = Run(streak(45, 52, "nan"), SKIP).trainer(61, tmp_path)
    run.hugging_face.save_state()
    for path in (tmp_path, tmp_path / "trainer_state.json"):
        (verdict,) = stabilizer.diagnose(path)
        assert verdict.spikes == run.monitor.events and run.events == [(46, "skipped", "data")]
        assert "8 steps were skipped" in verdict.headline


def test_the_first_five_bad_batches_are_saved_in_the_users_folder(tmp_path):
    steps = range(20, 41, 3)
    run = Run(dict.fromkeys(steps, "nan"), SKIP).plain(45, parts=2, snapshot_dir=tmp_path / "kept")
    paths = sorted((tmp_path / "kept").iterdir())
    assert len(paths) == 5 and len(run.events) == 7
    for step, path, event in zip(steps, paths, run.monitor.events, strict=False):
        assert str(path) in event.message and "row 3 of the step's batch 0" in event.message
        assert torch.equal(torch.cat([part["tokens"] for part in torch.load(path)]), batch_at(step)["tokens"])


def test_they_are_saved_nowhere_else(tmp_path):
    run = Run({22: "nan"}, SKIP | {"on_collapse": "stop"}).lightning(31, tmp_path)
    assert run.events == [(22, "skipped", "data")] and not list(tmp_path.rglob("*.pt"))
    assert "tensor" not in repr(run.monitor.state_dict()["bad_steps"])


def test_a_compiled_model_is_not_compiled_again():
    run, graphs = Run({52: "random"}, SKIP), []
    run.net.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, dynamic=False)
    run.plain(2, close=False)
    compiled = len(graphs)
    assert run.plain(61).events == [(52, "skipped", "data")] and len(graphs) == compiled > 0
