"""gradwire for Lightning: a callback that makes each step durable, and resumes by itself."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch

from gradwire import _adapters
from gradwire.client import Client
from gradwire.errors import Invalid
from gradwire.torch import Remote, _tracked, remote
from gradwire.torch._position import Position, Positioned

__all__ = ["Callback"]


class _Progress:
    """How far the trainer's loop has come.

    Lightning's own restart passes over a validation that is due. So the epoch begins again as usual, and its
    counters are put forward just before its first batch.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._loaded: Mapping[str, Any] | None = None
        self.is_in_epoch = False

    def state_dict(self) -> Mapping[str, Any]:
        trainer = self._trainer
        results = trainer.fit_loop.epoch_loop._results
        return self._loaded or {
            "loop": trainer.fit_loop.state_dict(),
            "epoch": trainer.current_epoch,
            "is_in_epoch": self.is_in_epoch,
            "is_stopped": trainer.should_stop,
            "generators": _tracked.generators(),
            "metrics": dict(trainer.callback_metrics),
            "means": [metric.meta.name for metric in results.values() if metric.meta.on_epoch],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not state["is_in_epoch"] and not state["epoch"]:  # The run had not begun.
            return
        self._loaded = state
        self._load_loop(state)
        for counts in vars(self._trainer.fit_loop.epoch_progress).values():
            vars(counts).update(dict.fromkeys(vars(counts), state["epoch"]))
        self._trainer.should_stop = state["is_stopped"]

    def _load_loop(self, state: Mapping[str, Any]) -> None:
        self._trainer.fit_loop.load_state_dict(state["loop"])
        self._trainer.fit_loop.restarting = False

    def put_forward(self, fetcher: Any) -> None:
        state = self._loaded
        self._loaded = None
        if not (state and state["is_in_epoch"]):
            return
        self._load_loop(state)
        _tracked.set_generators(state["generators"])  # The hooks of the epoch's start have run once more.
        self._trainer.callback_metrics.update(state["metrics"])
        done = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        fetcher.fetched += done
        if done and state["means"]:
            warnings.warn(
                f"in the resumed epoch, the means of {state['means']} cover only the batches from here on",
                stacklevel=2,
            )


class Callback(pl.Callback):
    """Moves the module's optimizer into the session `name`. Run again, the script goes on from its last step.

    `settings` are the session's others, such as `keep`.
    """

    optimizer: Remote

    def __init__(
        self,
        name: str,
        *,
        client: Client | None = None,
        if_exists: _adapters.IfExists = "resume",
        **settings: Any,
    ) -> None:
        self._name = name
        self._options = {"client": client, "if_exists": if_exists, **settings}
        self._position = Position()
        self._marked_step = 0

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if trainer.ckpt_path:
            raise Invalid("gradwire resumes by itself, so fit() takes no ckpt_path")
        process = trainer.strategy.process_dataloader

        def positioned(loader: object) -> object:
            loader = process(loader)
            return (
                Positioned(loader, self._position, lambda: trainer.current_epoch)
                if trainer.training
                else loader
            )

        vars(trainer.strategy)["process_dataloader"] = positioned

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if len(trainer.optimizers) != 1:
            raise Invalid(f"the module has {len(trainer.optimizers)} optimizers, and a session holds one")
        self.optimizer = remote(trainer.optimizers[0], self._name, model=pl_module, **self._options)
        tracked: dict[str, Any] = {each.state_key: each for each in trainer.callbacks if each is not self}  # type: ignore[attr-defined]
        tracked |= {
            f"scheduler {i}": config.scheduler for i, config in enumerate(trainer.lr_scheduler_configs)
        }
        if datamodule := trainer.datamodule:  # type: ignore[attr-defined]
            tracked["datamodule"] = datamodule
        self._progress = _Progress(trainer)
        self.optimizer.track(
            progress=self._progress, data=self._position, precision=trainer.precision_plugin, **tracked
        )
        self._marked_step = trainer.global_step
        loop = trainer.fit_loop.epoch_loop
        loop.advance = partial(self._advance, trainer, loop.advance)  # type: ignore[method-assign]

    def _advance(self, trainer: pl.Trainer, advance: Callable[[Any], None], fetcher: Any) -> None:
        """A mark belongs after a step's validation and before the next batch, where there is no hook."""
        self._progress.put_forward(fetcher)
        if trainer.global_step != self._marked_step:
            self._position.prefetched = len(fetcher.batches)
            self._mark(trainer, is_in_epoch=True)
        advance(fetcher)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not isinstance(trainer.train_dataloader, Positioned):
            raise Invalid("gradwire can keep its place in one training loader, and this trainer has several")

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == self._marked_step:
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        # Lightning has divided it by the number of batches in a step.
        scale = trainer.accumulate_grad_batches
        self._report(trainer, {"loss": loss * scale} if isinstance(loss, torch.Tensor) else {})

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._report(trainer, {})

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.global_step != self._marked_step:
            self._mark(trainer, is_in_epoch=False)

    def _report(self, trainer: pl.Trainer, metrics: dict[str, Any]) -> None:
        metrics |= trainer.callback_metrics  # Every rank reads them, since that may be a collective.
        if trainer.is_global_zero:
            self.optimizer.session.report(metrics)

    def _mark(self, trainer: pl.Trainer, is_in_epoch: bool) -> None:
        self._marked_step = trainer.global_step
        self._progress.is_in_epoch = is_in_epoch
        self.optimizer.mark()
