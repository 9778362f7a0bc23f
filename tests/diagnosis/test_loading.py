import importlib.util
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import stabilizer
from stabilizer.diagnosis.checkpoints.loading import load_model, load_tokenizer
from stabilizer.errors import InputError
from tests.diagnosis.checkpoints import llama, save

IDS = torch.arange(12)[None]


def refused(load, source, words, **options):
    with pytest.raises(InputError, match=words) as caught:
        load(str(source), **options)
    assert "\n" not in str(caught.value)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("causal", [False, True])
def test_a_folder_gives_back_the_saved_model(tmp_path, causal):
    model = llama()
    loaded = load_model(save(model, tmp_path), causal=causal)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert load_tokenizer(str(tmp_path))("w0 w5").input_ids == [1, 6]


def test_an_adapter_is_merged_into_its_base(tmp_path):
    peft = pytest.importorskip("peft")
    base = load_model(save(llama(), tmp_path / "base"))
    plain = base(IDS).logits
    tuned = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )
    loaded = load_model(save(tuned, tmp_path / "adapter"))
    torch.testing.assert_close(loaded(IDS).logits, tuned(IDS).logits)
    assert not torch.allclose(loaded(IDS).logits, plain, atol=1e-3)


def test_a_model_saved_while_wrapped_loads_and_its_bare_state_dict_is_refused(tmp_path):
    model = stabilizer.sigma_reparam(llama(), gamma=1.0)
    torch.testing.assert_close(load_model(save(model, tmp_path))(IDS).logits, model(IDS).logits)
    save_file({k: v.clone() for k, v in model.state_dict().items()}, tmp_path / "model.safetensors")
    refused(load_model, tmp_path, "would be random.*merge_reparam")


@pytest.mark.parametrize("change", [{"num_hidden_layers": 3}, {"intermediate_size": 16}])
def test_weights_that_would_be_random_are_refused(tmp_path, change):
    save(llama(), tmp_path)
    edit_config(tmp_path, **change)
    refused(load_model, tmp_path, "would be random.*config.json")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        "module._orig_mod.{}".format,
        lambda key: key.replace(".1.", ".1._orig_mod."),
    ],
)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_names_from_a_compiled_or_distributed_model(tmp_path, kind, rename, name):
    config = transformers.GPT2Config(vocab_size=64, n_embd=8, n_head=2, n_layer=2)
    model = (
        llama(tie_word_embeddings=True) if kind == "llama" else transformers.GPT2LMHeadModel(config).eval()
    )
    save(model, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    weights = {rename(key): value.clone() for key, value in model.state_dict().items()}
    (torch.save if name.endswith("bin") else save_file)(weights, tmp_path / name)
    assert torch.equal(load_model(str(tmp_path))(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("saved", [lambda model: model, lambda model: model.model])
@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"attention_bias": False}])
def test_part_of_a_checkpoint_is_not_measured(tmp_path, change, saved):
    save(saved(llama(attention_bias=True, tie_word_embeddings=True)), tmp_path)
    edit_config(tmp_path, **change)
    for causal in (False, True):
        refused(load_model, tmp_path, "only part of it.*config.json", causal=causal)


def test_a_spare_head_is_named_and_an_old_buffer_is_not(tmp_path):
    model = llama()
    save(model, tmp_path)
    spare = {"v_head.0.weight": torch.ones(2), "model.layers.0.self_attn.masked_bias": torch.ones(1)}
    save_file(model.state_dict() | spare, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match=r"left 1 weights .* such as v_head\.0\.$"):
        assert torch.equal(load_model(str(tmp_path))(IDS).logits, model(IDS).logits)


def test_wrong_paths_name_the_remedy(tmp_path):
    save(llama(), tmp_path / "checkpoint-1", with_tokenizer=False)
    refused(load_model, tmp_path / "missing", "no folder")
    refused(load_model, tmp_path, "such as .*checkpoint-1")
    refused(load_model, tmp_path / "checkpoint-1" / "config.json", "is a file")
    refused(load_tokenizer, tmp_path / "checkpoint-1", "tokenizer")
    (tmp_path / "checkpoint-1" / "model.safetensors").write_bytes(b"cut short")
    refused(load_model, tmp_path / "checkpoint-1", "Cannot load a model")


@pytest.mark.parametrize("config", [transformers.GPT2Config, transformers.BertConfig, transformers.T5Config])
def test_a_config_alone_is_no_tokenizer(tmp_path, config):
    config().save_pretrained(tmp_path)
    refused(load_tokenizer, tmp_path, "tokenizer")


def test_an_encoder_is_no_language_model(tmp_path):
    config = transformers.BertConfig(vocab_size=64, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    save(transformers.BertForMaskedLM(config), tmp_path)
    assert isinstance(load_model(str(tmp_path)), transformers.BertForMaskedLM)
    refused(load_model, tmp_path, "next token", causal=True)


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    marker = tmp_path / "ran"
    save(llama(), tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModel": "own.Model", "AutoModelForCausalLM": "own.Model"}
    edit_config(tmp_path, auto_map=own, attn_implementation="flash_attention_2")
    assert load_model(str(tmp_path), causal=True).config._attn_implementation == "sdpa"
    edit_config(tmp_path, model_type="own")
    refused(load_model, tmp_path, "its own code")
    assert not marker.exists()


def test_a_pickle_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    save(llama(), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({"weight": Touch()}, tmp_path / "pytorch_model.bin")
    refused(load_model, tmp_path, "more than tensors")
    assert not (tmp_path / "ran").exists()


def test_without_transformers_the_package_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    refused(load_model, "gpt2", "pip install transformers")
