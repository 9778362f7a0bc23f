import json
import math

import pytest
import torch
from typer.testing import CliRunner

from stabilizer.errors import InputError
from stabilizer.recipes.commands.temperature import app
from stabilizer.recipes.experiments import word_sorting
from stabilizer.recipes.experiments.temperature_llm import bootstrap_interval
from stabilizer.recipes.experiments.word_sorting import LABELS, WORDS, Scorer, sample_prompts
from stabilizer.temperature import attention_temperature


def run(folder, *arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--out", str(folder)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert (folder / f"{arguments[0]}.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((folder / "summary.json").read_text())


def tiny(kind, **options):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[UNK]", ":", *LABELS, *" ".join(WORDS.values()).split()]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.4}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(words), **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    return model, transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]")


def test_icl(tmp_path):
    shifts = run(tmp_path, "icl", "--dim", 10, "--length", 40, "--prompts", 300)["shifts"]
    assert shifts["none"]["optimal_tau"] == pytest.approx(1 + 10 / 40, rel=1e-3)
    covariance, mean = shifts["input_covariance"], shifts["input_mean"]
    assert covariance["grid_tau"] == pytest.approx(2.5, rel=0.05)
    assert covariance["bayes"] < covariance["simulation"]["at_optimum"] < covariance["simulation"]["at_1"] / 5
    assert mean["linear"]["at_1"] > 10 * mean["simulation"]["at_1"]


def test_the_drop_starts_at_its_step_and_lowers_entropy(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    runs = run(tmp_path, "drop", "--steps", 22, "--tau", 0.001)["runs"]
    assert [result["drop_step"] for result in runs.values()] == [None, 5, 11]
    control, during, after = (
        [
            point.value
            for point in EventAccumulator(str(tmp_path / name))
            .Reload()
            .Scalars("attention_entropy/model.blocks.0.attn")
        ]
        for name in runs
    )
    assert control[0] == during[0] and during[1] < control[1] / 2  # steps 0 and 10
    assert control[:2] == after[:2] and after[2] < control[2] / 2


@pytest.mark.filterwarnings("ignore:The loss was still falling")
def test_llm_scores_the_chosen_temperature_on_other_prompts(tmp_path):
    model, tokenizer = tiny("gpt2")
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    summary = run(
        tmp_path / "out", "llm", "--model", tmp_path / "model", "--noise", 0.5, "--prompts", 4, "--shots", 4
    )
    (level,) = summary["levels"]
    assert summary["model"] == "model"
    assert level["tau"] == min(level["trials"], key=lambda trial: trial[1])[0] != 1

    losses, labels = [], tokenizer.convert_tokens_to_ids(LABELS)
    with attention_temperature(model, level["tau"]):
        for prompt in sample_prompts("score", 4, shots=4, noise=0.5, seed=0):
            start = "".join(f"{word}: {LABELS[label]}\n" for word, label in prompt.demonstrations)
            ids = torch.tensor(tokenizer([f"{start}{word}:" for word, _ in prompt.queries])["input_ids"])
            targets = torch.tensor([label for _, label in prompt.queries])
            losses.append(torch.nn.functional.cross_entropy(model(ids).logits[:, -1, labels], targets).item())
    assert level["loss"]["tuned"]["mean"] == pytest.approx(sum(losses) / 4, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "shared"),
    [
        ("llama", {"intermediate_size": 16}, True),
        ("mistral", {"intermediate_size": 16, "num_key_value_heads": 2, "sliding_window": 4}, False),
        ("bloom", {}, False),
    ],
)
def test_queries_share_the_demonstrations_only_where_that_changes_nothing(kind, options, shared):
    scorer = Scorer(*tiny(kind, **options), shots=4)
    (prompt,) = sample_prompts("score", 1, shots=4, noise=0.5, seed=3)
    assert scorer.shared == shared
    torch.testing.assert_close(scorer(prompt), scorer._score_separately(prompt), atol=1e-4, rtol=0)


def test_noise_spoils_exactly_its_share_and_the_splits_share_no_word():
    truth = {word: label for label, text in enumerate(WORDS.values()) for word in text.split()}
    assert len(truth) == 128
    clean, noisy = (sample_prompts("score", 20, shots=16, noise=noise, seed=0) for noise in (0, 0.25))
    for before, after in zip(clean, noisy, strict=True):
        assert all(truth[word] == label for word, label in before.demonstrations + after.queries)
        assert sum(truth[word] != label for word, label in after.demonstrations) == 4
        assert before.queries == after.queries
        assert len(dict(after.demonstrations + after.queries)) == 16 + word_sorting.QUERIES
    chosen, scored = (
        {
            word
            for prompt in sample_prompts(split, 20, shots=16, noise=0, seed=0)
            for word, _ in prompt.demonstrations + prompt.queries
        }
        for split in ("choose", "score")
    )
    assert not chosen & scored


def test_the_interval_is_close_to_the_normal_one():
    values = torch.randn(200) + 3
    half = 1.96 * values.std().item() / math.sqrt(200)
    mean = values.mean().item()
    assert list(bootstrap_interval(values).values()) == pytest.approx(
        [mean, mean - half, mean + half], abs=half / 15
    )


def test_a_prompt_too_long_for_the_model_is_refused():
    with pytest.raises(InputError, match="Lower --shots"):
        Scorer(*tiny("gpt2", max_position_embeddings=16), shots=16)


@pytest.mark.parametrize(
    "arguments",
    [["llm", "--noise", "25"], ["llm", "--noise", "nan"], ["drop", "--tau", "0"], ["drop", "--lr", "nan"]],
)
def test_bad_options_are_refused_before_anything_is_written(arguments, tmp_path):
    with pytest.raises(InputError, match=arguments[1]):
        CliRunner().invoke(app, [*arguments, "--out", str(tmp_path / "out")], catch_exceptions=False)
    assert not (tmp_path / "out").exists()
