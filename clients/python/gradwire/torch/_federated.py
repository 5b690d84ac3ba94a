"""`federated`, which keeps an optimizer local and meets the other sites every so many steps."""

from contextlib import suppress
from typing import Any

import torch
from torch.optim import Optimizer

from gradwire._adapters import default_client
from gradwire._site.participant import LoopOptions
from gradwire.client import Client, Round, Session
from gradwire.errors import Conflict, Forbidden, Invalid
from gradwire.torch.models import buffers_of, load, tensors_of
from gradwire.torch.optimizer import Remote


class Site:
    """What `federated` puts in `optimizer.site`.

    `round` is the one being trained for, or None once the run is over. `weight` and `metrics` go with the
    next contribution.
    """

    round: Round | None

    def __init__(
        self,
        session: Session,
        model: torch.nn.Module,
        every: int,
        name: str | int | None,
        weight: float | None,
        options: LoopOptions,
    ) -> None:
        self.session = session
        self.weight = weight
        self.metrics: dict[str, Any] = {}
        self._model = model
        self._every = every
        self._steps = 0
        self._rounds = session.rounds(name, **options)
        self._begin_round()

    def _begin_round(self) -> None:
        self.round = next(self._rounds, None)
        self._steps = 0
        if self.round:
            load(self._model, self.round.parameters)
        else:
            load(self._model, self.session._io.run(self.session._last_parameters()))

    def _before_step(self, *_: Any) -> None:
        if self.round is None:
            raise Conflict(
                f"the rounds of {self.session.name!r} are over, so this step would never be shared; "
                "train only while `optimizer.site.round` is not None"
            )

    def _after_step(self, *_: Any) -> None:
        self._steps += 1
        if self.round and self._steps >= self._every:
            self.round.submit(tensors_of(self._model), weight=self.weight, metrics=self.metrics)
            self.metrics = {}
            self._begin_round()


def federated(
    optimizer: Optimizer,
    session: str | Session,
    /,
    *,
    model: torch.nn.Module,
    every: int,
    name: str | int | None = None,
    client: Client | None = None,
    weight: float | None = None,
    **settings: Any,
) -> Any:
    """Returns `optimizer`. Every so many steps it now contributes the model, waits, and loads the result.

    `name` is this site's, unless a token gives it. `settings` create the session if it does not exist; their
    `optimizer` is the outer one. The options of `Session.rounds` may be among them.
    """
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, Remote) or hasattr(optimizer, "site"):
        raise Invalid("federated() takes a local torch optimizer, which it has not been given before")
    if type(every) is not int or every < 1:
        raise Invalid(f"every is a number of steps from 1, unlike {every!r}")
    if not isinstance(session, Session):
        client = client or default_client(optimizer)
        session = client.session(session)
    options: Any = {key: settings.pop(key) for key in LoopOptions.__annotations__ if key in settings}
    if settings:
        _create(client, session, model, settings)
    site = Site(session, model, every, name, weight, options)
    optimizer.register_step_pre_hook(site._before_step)
    optimizer.register_step_post_hook(site._after_step)
    vars(optimizer)["site"] = site
    return optimizer


def _create(
    client: Client | None, session: Session, model: torch.nn.Module, settings: dict[str, Any]
) -> None:
    if client is None:
        raise Invalid("settings go with a session's name, and not with a session that exists")
    if not settings.get("federation"):
        raise Invalid('a new session needs its `federation` settings, as in federation={"quorum": 2}')
    settings = {"buffers": buffers_of(model), **settings}
    with suppress(Forbidden):  # A token cannot create, and is for a session that exists.
        client.create(session.name, parameters=tensors_of(model), if_exists="keep", **settings)
