import json
import math
import random

import pytest
import torch

from stabilizer.compress import kv_budget
from stabilizer.errors import InputError
from stabilizer.recipes.benchmarks.compress import caches, layers, passages
from stabilizer.recipes.commands.bench_compress import compress
from tests.compress.decoders import Masked, decoder, generate, logits, prompt
from tests.diagnosis import checkpoints


class Characters:
    """A tokenizer whose ids can be read back."""

    def __call__(self, text, **_):
        self.input_ids = list(text.encode())
        return self


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    text = folder / "text.txt"
    text.write_text("\n".join(random.Random(0).choices(checkpoints.WORDS, k=1000)))
    model = checkpoints.save(checkpoints.llama(max_position_embeddings=300), folder / "tiny")
    return {"model": model, "text": text, "prompt_tokens": 128, "passages": 2, "keys": 2}


def test_the_shared_prefill_predicts_what_generate_does():
    model, ids = decoder(), prompt(140)
    with kv_budget(model, 70):
        output = generate(model, ids)
    rest = output.sequences[0, 140:]
    found = {setting: (size, scores) for setting, size, scores in caches.predictions(model, ids[0], rest)}

    def assert_predicts(setting, expected):
        torch.testing.assert_close(found[setting][1], expected, atol=2e-4, rtol=1e-4)

    assert_predicts((caches.SIMILARITY, 70), logits(output)[0])
    assert_predicts((caches.FULL, 140), model(output.sequences).logits[0, 139:-1])
    window = Masked(model)
    window.gone = [(140, [[set(range(4, 140 - 66))] * 2] * 3)]
    assert_predicts((caches.RECENT, 70), window.model(output.sequences).logits[0, 139:-1])
    assert {size / tokens for (_, tokens), (size, _) in found.items()} == {3 * 2 * 2 * 8 * 4}


def test_a_key_counts_only_if_every_token_is_right():
    model, ids = decoder(), prompt(70)
    answer = generate(model, ids).sequences[0, 70:]
    wrong = torch.cat([answer[:-1], (answer[-1:] + 1) % 64])
    text = prompt(80)
    full = caches.compare_caches(model, text, [(ids[0], answer), (ids[0], wrong)], prompt_tokens=70)[0]
    assert (full["keys_found"], full["keys_by_depth"]) == (1, "10")
    labels = text.masked_fill(torch.arange(80) <= 70, -100)
    assert full["perplexity"] == pytest.approx(model(text, labels=labels).loss.exp().item(), rel=1e-4)


def test_pruning_rows_leave_the_model_whole():
    model, text = decoder(num_hidden_layers=4), prompt(20)
    rows = layers.compare_pruning(model, prompt(20), text)["rows"]
    assert rows[0]["perplexity"] == pytest.approx(model(text, labels=text).loss.exp().item(), rel=1e-4)
    assert (rows[3]["method"], rows[3]["removed"]) == (layers.EVEN, [2])
    model.model.layers[2].register_forward_hook(lambda _, x, y: x[0])
    assert rows[3]["perplexity"] == pytest.approx(model(text, labels=text).loss.exp().item(), rel=1e-4)


def test_pass_keys_lie_deeper_and_deeper():
    filler = torch.full((1, 300), ord("x"))
    depths = []
    for ids, answer in passages.pass_keys(Characters(), filler, count=4, length=256, seed=0):
        text, key = bytes(ids.tolist()).decode(), bytes(answer.tolist()).decode()
        assert len(text) == 256 and text.endswith("The pass key is") and len(key.strip()) == 5
        depths.append(text.index(f"The pass key is{key}."))
    assert depths == sorted(set(depths))


def test_change_and_its_standard_error():
    found = passages.perplexity_change([2.1, 3.3], [2.0, 3.0])
    assert found == pytest.approx({"change": math.exp(0.2) - 1, "standard_error": 0.1 * math.exp(0.2)})
    assert passages.perplexity_change([2.1], [2.0])["standard_error"] is None


def test_the_command_reads_a_windows_file_alike(inputs, tmp_path, capsys):
    windows = tmp_path / "text.txt"
    windows.write_text(inputs["text"].read_text(), encoding="utf-8-sig", newline="\r\n")
    compress(**inputs, out=tmp_path / "a")
    compress(**inputs | {"text": windows}, out=tmp_path / "b")
    first, second = (json.loads((tmp_path / name / "summary.json").read_text()) for name in "ab")
    assert first == second and (first["model"], first["passages"]) == ("tiny", 2)
    assert [row["tokens"] for row in first["caches"]] == [128, 64, 64, 64]
    assert (tmp_path / "a" / "compress.png").read_bytes().startswith(b"\x89PNG")
    assert f"{first['caches'][1]['perplexity']:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passages": 4}, "has 1,000 tokens.*longer --text"),
        ({"prompt_tokens": 200}, "--prompt-tokens 171 or less"),
    ],
)
def test_refusals_write_nothing(inputs, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        compress(**inputs | options, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_pruning_alone(inputs, tmp_path):
    compress(**inputs, out=tmp_path, caches=False)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["caches"] == [] and summary["pruning"]["rows"][0]["method"] == "unpruned"


def test_a_missing_text_names_its_option(inputs, tmp_path):
    with pytest.raises(InputError, match="--text"):
        compress(**inputs | {"text": tmp_path / "none.txt"})
