"""Trains a tiny language model with Transformers' Trainer. Kill it at any moment, and run it again."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import gradwire.transformers

set_seed(0)
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
)
counting = [torch.arange(start, start + 16) for start in range(48)]
data = [{"input_ids": tokens, "labels": tokens} for tokens in counting]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, num_train_epochs=10, learning_rate=0.01, logging_steps=10, save_strategy="no"
    )
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.add_callback(gradwire.transformers.Callback(trainer, "trainer-example"))
    trainer.train()
print("sum of the weights:", sum(parameter.sum().item() for parameter in model.parameters()))
