"""gradwire for Transformers' `Trainer`: a callback that makes each step durable, and resumes by itself."""

from collections.abc import Callable, Mapping
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from gradwire import _adapters
from gradwire.client import Client
from gradwire.errors import Invalid
from gradwire.torch import Remote, remote
from gradwire.torch._position import Position, Positioned

__all__ = ["Callback"]

_PROGRESS = (
    "global_step",
    "epoch",
    "num_input_tokens_seen",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)


class _Progress:
    """The trainer's counters, and the state of callbacks such as early stopping."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.is_finished = False

    def _stateful(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return {
            type(callback).__name__: callback
            for callback in callbacks
            if isinstance(callback, ExportableState)
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "counters": {name: getattr(self._trainer.state, name) for name in _PROGRESS},
            "callbacks": {
                name: callback.state()["attributes"] for name, callback in self._stateful().items()
            },
            "is_finished": self.is_finished,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(state["counters"])
        # The trainer has read these from its state already. Its mean loss is over the steps since.
        trainer._globalstep_last_logged = trainer.state.global_step
        trainer._initial_global_step = trainer.state.global_step
        for name, callback in self._stateful().items():
            vars(callback).update(state["callbacks"].get(name, {}))
        # A run that was stopped early stays stopped. One that has reached its length may be given more.
        self.is_finished = state["is_finished"] or trainer.state.global_step >= trainer.state.max_steps


class Callback(TrainerCallback):
    """Moves the trainer's optimizer into the session `name`. Run again, it goes on from its last step.

    It needs the trainer itself, since a callback's events cannot tell the loop where to start.
    """

    optimizer: Remote

    def __init__(
        self,
        trainer: Trainer,
        name: str,
        *,
        client: Client | None = None,
        if_exists: _adapters.IfExists = "resume",
        **settings: Any,
    ) -> None:
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise Invalid("DeepSpeed and FSDP shard the optimizer themselves, so it cannot run remotely")
        self._trainer = trainer
        self._name = name
        self._options = {"client": client, "if_exists": if_exists, **settings}
        self._position = Position(self._mark)
        self._progress = _Progress(trainer)
        self._marked_step: int | None = None
        self._steps_in_epoch = 1
        self._trainers_create_optimizer = trainer.create_optimizer
        self._trainers_run_epoch: Callable[..., None] = trainer._run_epoch
        vars(trainer).update(create_optimizer=self._create_optimizer, _run_epoch=self._run_epoch)

    def _create_optimizer(self, *arguments: Any) -> Remote:
        """It must move before Accelerate wraps it, which holds on to its `step`."""
        trainer = self._trainer
        if trainer.state.global_step:
            raise Invalid("gradwire resumes by itself, so train() takes no resume_from_checkpoint")
        self._trainers_create_optimizer(*arguments)
        optimizer: Any = trainer.optimizer
        self.optimizer = remote(optimizer, self._name, model=trainer.model, **self._options)
        return self.optimizer

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **rest: Any) -> None:
        trainer = self._trainer
        if self._marked_step is None:
            tracked = {"progress": self._progress, "data": self._position, "scheduler": trainer.lr_scheduler}
            if trainer.accelerator.scaler:
                tracked["scaler"] = trainer.accelerator.scaler
            self.optimizer.track(**tracked)
            self._marked_step = trainer.state.global_step
        if self._progress.is_finished:
            trainer.control.should_training_stop = True
        elif epoch >= self._position.epoch:
            self._steps_in_epoch = rest["steps_in_epoch"]
            loader = Positioned(train_dataloader, self._position, lambda: epoch)
            self._trainers_run_epoch(epoch=epoch, train_dataloader=loader, **rest)

    def _mark(self) -> None:
        """It comes before the next batch, and so after the evaluation that a step may bring."""
        if self._marked_step not in (None, self._trainer.state.global_step):
            self._marked_step = self._trainer.state.global_step
            self.optimizer.mark()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The trainer counts a resumed epoch's batches from 0.
        state.epoch = self._position.epoch + self._position.taken / self._steps_in_epoch

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if logs and state.is_world_process_zero and self._marked_step is not None:
            self.optimizer.session.report(logs)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._progress.is_finished = state.global_step < state.max_steps
        self._mark()
