"""`remote`, which moves a torch optimizer's state and arithmetic into a session."""

import copyreg
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from gradwire._adapters import IfExists, check_arguments, default_client
from gradwire.client import Client, Session
from gradwire.errors import Invalid
from gradwire.torch import _extras, _layout, _ranks, _rules, _state, _state_dicts, _steps
from gradwire.torch._extras import Extras, without_extras
from gradwire.torch._opening import open_session
from gradwire.torch._run import Run
from gradwire.torch._sync import SessionSync
from gradwire.torch._weights import Weights
from gradwire.torch.server_rule import ServerRule, fill_defaults, require_same_rule


class Remote(Optimizer):
    """What `remote` mixes into an optimizer's class. Copying or pickling one gives a local optimizer."""

    _sync: SessionSync
    _run: Run
    _local_class: type[Optimizer]
    _fetched: _state.State | None = None  # what `state` was before anyone could edit it
    _is_averaged = False

    @property
    def session(self) -> Session:
        return self._sync.session

    @property
    def steps(self) -> int:
        """The steps taken, with those of the run that this one resumed."""
        return self._sync.steps

    @property
    def iterations(self) -> int:
        """How often `mark` has been called, also by the run that this one resumed."""
        return self._run.iterations

    @property
    def state(self) -> _state.State:
        """The state, downloaded on first use after a step. The next step uploads any edits to it."""
        if "state" not in vars(self):
            self._fetched = self._sync.state_in(self._sync.checkpoint())
            vars(self)["state"] = _state.on_devices(self._fetched)
        state: _state.State = vars(self)["state"]
        return state

    @state.setter
    def state(self, state: _state.State) -> None:
        vars(self)["state"] = state
        self._fetched = None

    def _push_structure(self) -> None:
        """Tells the session of edits to `state` and to the groups' lists of parameters."""
        self._require_own_weights()
        state = vars(self).get("state")
        sync = self._sync
        if state is not None:
            if self._fetched is None or _state.differs(state, self._fetched):
                _layout.replace(sync, self, state)
            self._drop_cached_state()
        if not sync.weights.match(self.param_groups):
            _layout.regroup(sync, self)

    def _require_own_weights(self) -> None:
        if self._is_averaged:
            raise Invalid("the model holds the averaged weights; leave `with optimizer.averaged()` first")

    def _drop_cached_state(self) -> None:
        vars(self).pop("state", None)
        self._fetched = None

    def step(
        self, closure: Callable[[], Any] | None = None, *, metrics: Mapping[str, Any] | None = None
    ) -> Any:
        """One durable step. `metrics`, such as the loss, go into the session's history."""
        self._opt_called = True
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._push_structure()
        _steps.step(self._sync, self, metrics)
        return loss

    # Schedulers wrap `step` only to set `_opt_called`. This mark satisfies those made before `remote` too.
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    def track(self, **objects: Any) -> None:
        """Names the objects that each mark keeps, such as a scheduler. Call it once, just before the loop.

        A resumed run goes back to its last mark: the weights, the optimizer, these objects, the model's
        buffers and the random generators.
        """
        self._push_structure()
        self._run.track(self, objects)

    def mark(self, label: str | None = None) -> None:
        """Says that an iteration is whole, so a resumed run goes on from here. `label` keeps it for good."""
        self._push_structure()
        self._run.mark(self, label)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this the model holds the session's averaged weights, and afterwards its own again."""
        self._push_structure()
        weights = self._sync.weights
        averages = self.session.read(list(weights.parameters), averaged=True)
        own = {name: array.copy() for name, array in weights.arrays().items()}
        self._is_averaged = True
        try:
            weights.edit(averages)
            yield
        finally:
            weights.edit(own)
            self._is_averaged = False

    def pull(self) -> None:
        """Loads the session's weights into the model, over any local edits."""
        self._require_own_weights()
        self._drop_cached_state()
        _steps.pull(self._sync)

    def push(self, *, overwrite: bool = False) -> None:
        """Stores local edits now, not with the next step. `overwrite` stores all, whoever wrote last."""
        self._push_structure()
        _steps.push(self._sync, self, overwrite)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._push_structure()
        except Exception:
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        cached = vars(self).get("state")
        vars(self)["state"], extras = _state_dicts.save(self._sync, Weights(self.param_groups), cached)
        try:
            saved = super().state_dict()
            return {**saved, "param_groups": extras.added_to(saved["param_groups"])}
        finally:
            vars(self)["state"] = cached
            if cached is None:
                self._drop_cached_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not isinstance(state_dict, Mapping) or not state_dict.keys() >= {"state", "param_groups"}:
            raise Invalid("an optimizer's state_dict is a mapping with `state` and `param_groups`")
        self._require_own_weights()
        require_same_rule(self, state_dict["param_groups"])
        if not self._sync.weights.match(self.param_groups):
            self._push_structure()
        before = self.param_groups
        hooked = []
        extras = Extras.find(state_dict["param_groups"], state_dict["state"])
        try:
            with (
                self.register_load_state_dict_pre_hook(lambda _, final: hooked.append(final)),
                _casting_state(),
            ):
                super().load_state_dict(
                    {**state_dict, "param_groups": without_extras(state_dict["param_groups"])}
                )
            parameters = list(self._sync.weights.parameters.values())
            keys = [key for group in hooked[0]["param_groups"] for key in group["params"]]
            _state.unround(self.state, parameters, [hooked[0]["state"].get(key, {}) for key in keys])
            if extras:
                _state.unround(self.state, parameters, extras.wide_state)
            _state_dicts.load(self._sync, self, self.state, extras)
        except Exception:
            self.param_groups = before
            raise
        finally:
            self._drop_cached_state()

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        # A copy is local, since two must not write to one session and a pickle must outlive the server.
        fields = dict(self.__getstate__())
        fields["state"] = _state.on_devices(self.state, narrow=True)
        _, extras = _state_dicts.save(self._sync, Weights(self.param_groups), self.state)
        fields["param_groups"] = extras.added_to(self.param_groups)
        return copyreg._reconstructor, (self._local_class, object, None), fields  # type: ignore[attr-defined]


def _casting_state() -> AbstractContextManager[Any]:
    """Has torch cast a loaded state to its parameters' dtypes, which `unround` undoes where that loses bits.

    torch 2.11 always casts. A later one warns, unless it is told whether to.
    """
    choose = getattr(torch.optim, "preserve_state_dtype_on_load", None)
    return choose(False) if choose else nullcontext()


@functools.cache
def _remote_class(local: type[Optimizer]) -> type[Remote]:
    kind: type[Remote] = type(f"Remote{local.__name__}", (Remote, local), {"_local_class": local})
    return kind


def remote(
    optimizer: Optimizer,
    name: str,
    *,
    model: torch.nn.Module | None = None,
    client: Client | None = None,
    if_exists: IfExists = "error",
    distributed: bool = True,
    **settings: Any,
) -> Remote:
    """Moves `optimizer`, with any state that it has, into the session `name`, and returns the same object.

    With `model`, tensors have its names, and its buffers are stored too.

    If the name is taken, `if_exists` must say to "resume", which loads the session's weights into the model,
    or to "replace". Under torch.distributed every rank calls this, and those that give one name make one
    step; `distributed=False` is for a rank that acts alone. `settings` are the session's others, as `clip`.
    """
    if isinstance(optimizer, Remote):
        raise Invalid(
            f"this optimizer already runs in session {optimizer.session.name!r}; "
            "make a new one to resume or replace a session"
        )
    kind = _rules.torch_class(optimizer)
    check_arguments(client, settings, derived=("optimizer", "groups", "buffers", "default_buffers", "frozen"))
    client = client or default_client(optimizer)
    if isinstance(optimizer, ServerRule):
        fill_defaults(optimizer, client.optimizers())
    ranks = _ranks.sharing(name) if distributed else _ranks.Alone()
    sync = SessionSync(optimizer, kind, client.session(name), ranks, model)
    open_session(sync, client, optimizer, if_exists, settings)
    optimizer.param_groups[0].pop(_extras.KEY, None)

    # In place, so that schedulers, hooks and trainers that hold the optimizer already go on working.
    # These attributes would hide the new class's: the state, a scheduler's wrapper of `step`, and the
    # flag by which a fused optimizer tells GradScaler that it unscales the gradients itself.
    for attribute in ("state", "step", "_step_supports_amp_scaling"):
        vars(optimizer).pop(attribute, None)
    optimizer.__class__ = _remote_class(type(optimizer))  # type: ignore[arg-type]
    assert isinstance(optimizer, Remote)
    optimizer._sync = sync
    optimizer._run = Run(sync)
    if sync.steps:  # a scheduler may then be brought up to date without its warning
        optimizer._opt_called = True
    optimizer._patch_step_function()
    return optimizer
