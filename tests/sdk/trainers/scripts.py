"""Training scripts as users write them. `python -m tests.sdk.trainers.scripts` prints each one's kills."""

import json
import logging
import os
import socket
import sys
import tempfile
import time
from functools import partial

import lightning.pytorch as pl
import peft
import torch
import transformers
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import gradwire.lightning
import gradwire.transformers
from gradwire.torch import tensors_of
from tests.sdk.trainers import killing


def masked(rows):
    """It draws from the global generator, as a masked language model's collator does."""
    tokens = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.2), "labels": tokens}


def with_transformers(name, lora=False, callbacks=(), **options):
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=30, n_positions=8, n_embd=8, n_layer=1, n_head=2, eos_token_id=0, bos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    if lora:
        lora_config = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model.bfloat16(), lora_config, autocast_adapter_dtype=False)
    rows = [{"input_ids": row} for row in torch.randint(30, (22, 8))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=3,
            learning_rate=0.01,
            weight_decay=0.1,
            warmup_steps=2,
            lr_scheduler_type="cosine",
            logging_steps=1,
            eval_strategy="epoch",
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        trainer = transformers.Trainer(model, arguments, masked, rows, rows[:2], callbacks=list(callbacks))
        trainer.remove_callback(transformers.PrinterCallback)
        if name:
            trainer.add_callback(gradwire.transformers.Callback(trainer, name))
        trainer.train()
    return tensors_of(model), trainer


class Net(pl.LightningModule):
    def __init__(self, on_batch):
        super().__init__()
        self.on_batch = on_batch
        layers = [
            torch.nn.Linear(3, 8, bias=False),
            torch.nn.BatchNorm1d(8),
            torch.nn.Dropout(),
            torch.nn.Linear(8, 1),
        ]
        self.net = torch.nn.Sequential(*layers)

    def training_step(self, batch, _):
        self.on_batch(self.trainer)
        return self.net(batch[0]).square().mean()

    def validation_step(self, batch, _):
        self.on_batch(self.trainer)
        self.log("val_loss", self.net(batch[0] + torch.rand(3)).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        schedulers = torch.optim.lr_scheduler
        return [optimizer], [
            {"scheduler": schedulers.MultiStepLR(optimizer, [2, 7]), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "epoch"},
            {
                "scheduler": schedulers.ReduceLROnPlateau(optimizer, threshold=0.9, patience=0),
                "monitor": "val_loss",
            },
        ]


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.randn(3),) for _ in range(28))


def with_lightning(name, data="shuffled", on_batch=lambda _: None, **options):
    logging.getLogger("lightning").setLevel(logging.ERROR)
    torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))
    model = Net(on_batch)
    rows = TensorDataset(torch.linspace(0, 5, 3 * 28 * options.get("devices", 1)).sin().reshape(-1, 3))
    loader = {
        "shuffled": lambda: DataLoader(rows, 4, shuffle=True),
        "own generator": lambda: DataLoader(
            rows, 4, shuffle=True, generator=torch.Generator().manual_seed(1)
        ),
        "stream": lambda: DataLoader(Stream(), 4),
    }[data]()
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=3,
        accumulate_grad_batches=2,
        callbacks=[gradwire.lightning.Callback(name)] if name else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model, loader, DataLoader(rows, 28))
    return tensors_of(model), trainer


def on_two_ranks(name):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    other = os.fork()
    rank = "0" if other else "1"
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        WORLD_SIZE="2",
        LOCAL_RANK=rank,
        GLOO_SOCKET_IFNAME="lo",
    )
    with_lightning(name, on_batch=lambda _: time.sleep(0.01), devices=2, strategy="ddp")
    if not other:
        os._exit(0)
    assert os.waitpid(other, 0)[1] == 0


KILLED = {
    "trainer": partial(with_transformers, lora=True, bf16=True),
    "lightning": partial(with_lightning, on_batch=lambda _: time.sleep(0.01)),
    "lightning-ranks": on_two_ranks,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    _ = transformers.GPT2LMHeadModel, transformers.Trainer  # Loaded once, and not by each child.
    kills = {}
    for seed, (script, train) in enumerate(KILLED.items()):
        killing.once(partial(train, f"{script}-unbroken"))
        kills[script] = killing.until_finished(partial(train, f"{script}-killed"), f"{script}-killed", seed)
    json.dump(kills, sys.stdout)
