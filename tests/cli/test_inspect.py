import csv
import json
import math
import random

import pytest
import torch
import transformers

from stabilizer.cli.inspect import inspect
from stabilizer.diagnosis.checkpoints.inspection import inspect_all
from stabilizer.errors import InputError
from tests.diagnosis.checkpoints import WORDS, llama, save, tokenizer

TEXT = "\n".join(random.Random(0).choices(WORDS, k=64))


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT)
    return path


def measured(source, text, **options):
    defaults = {"tokens": 512, "tokenizer": None, "device": "cpu", "dtype": "float32"}
    return inspect_all([source], text, **defaults | options)[0][0]


def test_checkpoints_side_by_side_show_where_a_run_died(tmp_path, text, capsys):
    model, run = llama(), tmp_path / "run"
    attention = model.model.layers[1].self_attn
    save(model, run / "checkpoint-500")
    attention.q_proj.weight.data *= 3000
    save(model, run / "checkpoint-1000", with_tokenizer=False)
    ids = torch.tensor([tokenizer()(TEXT).input_ids])
    model.set_attn_implementation("eager")
    output = model(ids, labels=ids, output_attentions=True)
    attention.q_proj.weight.data[:] = math.nan
    save(model, run / "checkpoint-1500", with_tokenizer=False)
    save(model, run / "checkpoint-2000")
    (run / "checkpoint-2000/model.safetensors").write_bytes(b"killed while saving")

    with pytest.raises(InputError, match=r"1 of the models.*checkpoint-2000"):
        inspect(sorted(map(str, run.iterdir())), text, out=tmp_path / "out")
    printed = capsys.readouterr().out
    assert "From checkpoint-500 to checkpoint-1000" in printed
    assert "1 of 2 layers, most in model.layers.1.self_attn" in printed
    assert "checkpoint-1500: attention is NaN or infinite, first in model.layers.1.self_attn" in printed
    with (tmp_path / "out/heads.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["model"] == "checkpoint-1000"]
    expected = torch.special.entr(torch.cat(output.attentions, 1)[0]).sum(-1).mean(-1)
    assert [float(row["entropy"]) for row in rows] == pytest.approx(expected.tolist(), abs=1e-4)
    assert {row["label"] for row in rows[4:]} == {"unpredictable"}
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["models"][1]["loss"] == pytest.approx(output.loss.item(), abs=1e-4)
    assert list(summary["not_measured"]) == ["checkpoint-2000"]
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {"heads.png", "gallery.png"}


def test_a_short_text_gets_entropy_but_no_labels(tmp_path, text, capsys):
    inspect([save(llama(), tmp_path / "[red]$a_$")], text, tokens=8, out=tmp_path / "out")
    printed = capsys.readouterr().out
    assert "[red]$a_$: Heads are labelled from 32 tokens" in printed and "Gallery" not in printed
    (summary,) = json.loads((tmp_path / "out/summary.json").read_text())["models"]
    assert summary["labels"] is None and summary["normalized_entropy"] > 0.99


@pytest.mark.parametrize(
    ("kind", "head", "layers", "tokens"),
    [
        ("bert", "ForMaskedLM", 1, 40),
        ("roberta", "Model", 1, 38),
        ("bart", "ForConditionalGeneration", 3, 40),
    ],
)
def test_encoders_run_on_as_much_text_as_they_have_positions(tmp_path, text, kind, head, layers, tokens):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "decoder_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=64, max_position_embeddings=40, **sizes)
    result = measured(save(getattr(transformers, kind.capitalize() + head)(config), tmp_path / kind), text)
    assert (len(result.layers), result.tokens, result.loss) == (layers, tokens, None)
    assert all(head.dominant_channel is None and head.entropy > 1 for head in result.heads)


def test_a_file_from_windows_gives_the_same_result(tmp_path, text):
    folder = save(llama(), tmp_path / "model")
    clean = measured(folder, text)
    text.write_text(TEXT + "\n", encoding="utf-8-sig", newline="\r\n")
    assert measured(folder, text).layers == clean.layers


@pytest.mark.parametrize(
    ("content", "words"),
    [(b" \n", "is empty"), (b"w1", "too short"), (b"caf\xe9", "UTF-8"), (TEXT.encode("utf-16-le"), "UTF-8")],
    ids=["empty", "one word", "latin-1", "utf-16"],
)
def test_a_bad_text_is_refused(tmp_path, text, content, words):
    text.write_bytes(content)
    with pytest.raises(InputError, match=words):
        measured(save(llama(), tmp_path / "model"), text)


def test_a_tokenizer_is_not_borrowed_from_another_kind_of_model(tmp_path, text):
    other = llama()
    other.resize_token_embeddings(2 * other.config.vocab_size)
    sources = [save(llama(), tmp_path / "a"), save(other, tmp_path / "b", with_tokenizer=False)]
    found, failures = inspect_all(sources, text, tokens=64, tokenizer=None, device="cpu", dtype="float32")
    assert len(found) == 1 and ["--tokenizer" in why for why in failures.values()] == [True]


def test_other_mistakes_name_the_option_to_change(tmp_path, text):
    bare = save(llama(), tmp_path / "bare", with_tokenizer=False)
    with pytest.raises(InputError, match="--tokenizer"):
        measured(bare, text)
    tokenizer().save_pretrained(tmp_path / "words")
    assert measured(bare, text, tokenizer=str(tmp_path / "words")).tokens == 64
    with pytest.raises(InputError, match="--device"):
        measured(bare, text, device="gpu")
    with pytest.raises(InputError, match="--text"):
        measured(bare, tmp_path / "missing.txt")
    with pytest.raises(InputError, match="no folder"):
        measured(str(tmp_path / "missing"), text)
    small = llama()
    small.resize_token_embeddings(8)
    with pytest.raises(InputError, match=r"tokens that .* lacks"):
        measured(save(small, tmp_path / "small"), text)
