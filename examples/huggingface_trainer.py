"""Watch attention under the Hugging Face Trainer: python examples/huggingface_trainer.py"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import stabilizer

model = GPT2LMHeadModel(
    GPT2Config(vocab_size=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
)
repeats = torch.randint(32, (240, 6)).repeat(1, 3)
arguments = TrainingArguments(
    "logs/trainer", max_steps=30, learning_rate=3e-3, logging_steps=10, save_strategy="no"
)
data = [{"input_ids": row, "labels": row} for row in repeats]

callback = stabilizer.EntropyTrainerCallback()
Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()

assert callback.latest is not None
for name, stats in callback.latest.layers.items():
    print(name, "entropy by head:", stats.entropy)
print("Events:", callback.events)
print("Curves: tensorboard --logdir logs/trainer")
