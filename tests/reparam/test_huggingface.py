import copy
import json
import subprocess
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel

from stabilizer import merge_reparam, sigma_reparam
from stabilizer.reparam import decay_groups
from tests.reparam.tiny import ENGLISH, assert_same_state, norm_errors, text

IDS = text(0, 2)[:, :16].contiguous()
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
TEXT = {"input_ids": IDS, "labels": IDS}
MODELS = {
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, **SIZES)), TEXT),
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(vocab_size=256, **SIZES)), TEXT),
    "t5": lambda: (hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=256, **T5)), TEXT),
    "vit": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **SIZES)),
        {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])},
    ),
}


def gpt2():
    config = hf.GPT2Config(vocab_size=256, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return hf.GPT2LMHeadModel(config).eval()


def tune(model, optimizer, steps, inputs=TEXT):
    for _ in range(steps):
        optimizer.zero_grad()
        model(**inputs).loss.backward()
        optimizer.step()
    return model


def adam(model, lr=0.02):
    return torch.optim.AdamW(decay_groups(model, weight_decay=0.1), lr)


ELSEWHERE = """
import json, sys
sys.modules["stabilizer"] = None
import torch, transformers
model, report = transformers.GPT2LMHeadModel.from_pretrained(sys.argv[1], output_loading_info=True)
assert not any(report.values()), report
print(model(torch.tensor(json.loads(sys.argv[2]))).logits[:, -1].tolist())
"""


def test_load_wrap_train_average_save_resume_merge_reload(tmp_path):
    original = gpt2()
    original.save_pretrained(tmp_path / "original")

    def start():
        model = sigma_reparam(hf.GPT2LMHeadModel.from_pretrained(tmp_path / "original"))
        return model, adam(model), AveragedModel(model, use_buffers=True)

    def carry_on(model, optimizer, average):
        for _ in range(4):
            average.update_parameters(tune(model, optimizer, 1))

    first, second = start(), start()
    torch.testing.assert_close(first[0](IDS).logits, original(IDS).logits)
    carry_on(*first)
    torch.save([part.state_dict() for part in first], tmp_path / "run.pt")
    for part, state in zip(second, torch.load(tmp_path / "run.pt"), strict=True):
        part.load_state_dict(state)
    carry_on(*first)
    carry_on(*second)
    assert_same_state(second[0], first[0])
    assert_same_state(second[2], first[2])

    model = second[2].module
    assert max(norm_errors(model)) < 0.02
    result = model(**TEXT)
    assert result.loss < original(**TEXT).loss - 0.3
    merge_reparam(model).save_pretrained(tmp_path / "merged")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert vars(model).keys() >= vars(original).keys() and "save_pretrained" not in vars(model)
    command = [sys.executable, "-c", ELSEWHERE, tmp_path / "merged", json.dumps(IDS.tolist())]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    torch.testing.assert_close(torch.tensor(json.loads(printed)), result.logits[:, -1])


@pytest.mark.parametrize("family", MODELS)
def test_other_families_wrap_train_and_export(family, tmp_path):
    model, inputs = MODELS[family]()
    before = model.eval()(**inputs)
    torch.testing.assert_close(sigma_reparam(model)(**inputs).logits, before.logits)
    after = tune(model, adam(model), 3, inputs)(**inputs)
    assert after.loss < before.loss and max(norm_errors(model)) < 0.01
    model.save_pretrained(tmp_path / "wrapped")
    merge_reparam(model).save_pretrained(tmp_path / "merged")
    for folder in ("wrapped", "merged"):
        torch.testing.assert_close(
            type(model).from_pretrained(tmp_path / folder)(**inputs).logits, after.logits
        )


@pytest.mark.parametrize("case", ["whole", "only a part was shown", "state dict given", "copy"])
def test_saving_while_wrapped_loses_nothing(case, tmp_path):
    model = gpt2()
    sigma_reparam(model.transformer.h if case == "only a part was shown" else model, gamma=1.0)
    model = copy.deepcopy(model) if case == "copy" else model
    tune(model, adam(model), 2)
    model.save_pretrained(tmp_path, state_dict=model.state_dict() if case == "state dict given" else None)
    torch.testing.assert_close(hf.GPT2LMHeadModel.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)
    state, resumed = load_file(tmp_path / "model.safetensors"), sigma_reparam(gpt2())
    assert not resumed.load_state_dict(state, strict=False).unexpected_keys
    assert_same_state(resumed, model)
    assert merge_reparam(state).keys() == gpt2().state_dict().keys() - {"lm_head.weight"}


def test_the_trainer_resumes_bit_for_bit(tmp_path):
    def run(resume):
        torch.manual_seed(0)
        model = sigma_reparam(gpt2())
        arguments = hf.TrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            learning_rate=0.02,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            gradient_checkpointing=True,
        )
        data = [{"input_ids": ids, "labels": ids} for ids in text(0, 32)]
        hf.Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=resume)
        return model

    assert_same_state(run(None), run(str(tmp_path / "checkpoint-2")))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_lora_into_wrapped_layers_is_refused_and_works_after_merge_reparam(safe_merge):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], r=2, init_lora_weights=False)
    model = peft.get_peft_model(sigma_reparam(MODELS["llama"]()[0], gamma=1.0), config).eval()
    logits = model(IDS).logits
    with pytest.raises(RuntimeError, match=r"merge_reparam\(model\) before merging a LoRA"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert model(IDS).logits.equal(logits)
    torch.testing.assert_close(
        merge_reparam(model).merge_and_unload(safe_merge=safe_merge)(IDS).logits, logits
    )


def test_a_wrapped_lora_adapter_learns_from_zero_and_saves(tmp_path):
    peft = pytest.importorskip("peft")
    base = MODELS["llama"]()[0]
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_modules=["v_proj"], r=2)).eval()
    tune(sigma_reparam(model), adam(model), 3).save_pretrained(tmp_path)
    assert model(**TEXT).loss < base(**TEXT).loss
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(IDS).logits, model(IDS).logits)


@pytest.mark.download
def test_distilgpt2_keeps_its_loss_and_fine_tunes_like_the_plain_model():
    plain = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    pieces = [ENGLISH[at : at + 1000].decode(errors="ignore") for at in range(0, 400_000, 10_000)]
    ids = torch.tensor(tokenizer(pieces, truncation=True, max_length=32).input_ids)
    held_out, batches = ids[::5].contiguous(), [ids[1 + 5 * i : 5 + 5 * i] for i in range(8)]

    def loss(model):
        with torch.no_grad():
            return model(held_out, labels=held_out).loss.item()

    def fine_tune(model):
        optimizer = adam(model, lr=5e-5)
        for batch in batches:
            tune(model, optimizer, 1, {"input_ids": batch, "labels": batch})
        return loss(model)

    model = sigma_reparam(copy.deepcopy(plain), gamma=1.0)
    before, wrapped = loss(plain), loss(model)
    tuned, control = fine_tune(model), fine_tune(plain)
    print(f"plain {before:.6f}, wrapped {wrapped:.6f}, tuned {tuned:.3f}, plain {control:.3f}")
    assert wrapped == pytest.approx(before, abs=1e-4)
    assert tuned < before - 0.1 and tuned == pytest.approx(control, abs=0.05)
    assert max(norm_errors(model.transformer.h[0])) < 0.01
    assert loss(merge_reparam(model)) == pytest.approx(tuned, abs=1e-4)
