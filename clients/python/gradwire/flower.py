"""A Flower strategy whose model and optimizer state live in a gradwire session."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from logging import INFO, WARNING
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from gradwire._adapters import default_client
from gradwire.client import Client
from gradwire.dtypes import Tensor
from gradwire.errors import Conflict, Invalid

_RELEASED = "released"  # Under a wrapper, the label of the last version that the nodes may see.

Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]


def _tensors(record: ArrayRecord) -> dict[str, Tensor]:
    return {name: array.numpy() for name, array in record.items()}


def _renumbered(result: Result, rounds_before: int) -> Result:
    fields = ("train_metrics_clientapp", "evaluate_metrics_clientapp", "evaluate_metrics_serverapp")
    metrics = {
        field: {number + rounds_before: record for number, record in getattr(result, field).items()}
        for field in fields
    }
    return replace(result, **metrics)


class Strategy(FedAvg):  # type: ignore[misc]
    """Samples nodes as `FedAvg` does, with its `options`, and leaves aggregation to the session `name`.

    `settings` are those of `Client.create`, such as `optimizer` and `federation`. A reply that the session
    refuses, such as one with NaN, is logged and left out. If the session exists, `start` goes on from it.
    """

    def __init__(
        self,
        name: str,
        settings: Mapping[str, Any] | None = None,
        *,
        client: Client | None = None,
        **options: Any,
    ) -> None:
        self._settings = {"federation": {}, **(settings or {})}
        if self._settings["federation"].get("privacy"):
            options.setdefault("fraction_evaluate", 0.0)  # The nodes' scores would leave with no noise.
        super().__init__(**options)
        if self._settings["federation"].get("mode", "rounds") != "rounds":
            raise Invalid("federation.mode must be rounds: Flower's strategies are synchronous")
        self._client = client or default_client(self)
        self.session = self._client.session(name)
        self._version = 0
        self._rounds_before = 0
        self._sampled = 0
        self._names: list[str] = []
        self._is_started = False
        self._is_wrapped = False
        self._opened_at = 0
        self._released: int | None = None

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Evaluate | None = None,
        should_stop: Callable[[int, Result], bool] | None = None,
    ) -> Result:
        """Runs those of `num_rounds` that the session has not had yet, under their own numbers."""
        arrays = self._open(initial_arrays)
        done = self._rounds_before
        evaluate = evaluate_fn and (lambda number, arrays: evaluate_fn(number + done, arrays))
        stop = should_stop and (lambda number, result: should_stop(number + done, _renumbered(result, done)))
        left = max(0, num_rounds - done)
        result = super().start(grid, arrays, left, timeout, train_config, evaluate_config, evaluate, stop)
        return _renumbered(result, done)

    def _open(self, initial_arrays: ArrayRecord) -> ArrayRecord:
        """Creates or resumes the session, and returns its parameters."""
        self._is_started = True
        self._names = list(initial_arrays)
        self._client.create(
            self.session.name, parameters=_tensors(initial_arrays), if_exists="keep", **self._settings
        )
        if self.session.status()["round"]["received"]:  # from a Flower server that died while it sent them
            self.session.abandon_round()
        kept = self.session.versions()
        for label in kept["labels"]:
            if self._is_wrapped and label["label"] == _RELEASED and label["version"] != kept["version"]:
                self.session.rewind(_RELEASED)  # The last round never got the wrapper's noise.
        self._rounds_before = self.session.status()["step"]
        if self._rounds_before:
            log(INFO, "Resuming session %r after round %s", self.session.name, self._rounds_before)
        return self._current()

    def _release(self, arrays: ArrayRecord) -> None:
        """A wrapper changes the aggregate after this strategy has made it. The session takes that over."""
        if self._is_wrapped and self._released != self._version:
            if self._version != self._opened_at:
                self._version = self.session.set_parameters(_tensors(arrays), base_version=self._version)
            self._released = self.session.keep(_RELEASED)

    def configure_train(self, server_round: int, arrays: ArrayRecord, *rest: Any) -> Iterable[Message]:
        if not self._is_started:  # A wrapper runs the loop itself, and never calls `start`.
            self._is_wrapped = True
            arrays.update(self._open(arrays))  # In place, since the wrapper clips against this very record.
            self._opened_at = self._version
        self._release(arrays)
        messages = list(super().configure_train(server_round + self._rounds_before, arrays, *rest))
        self._sampled = len(messages)
        return messages

    def configure_evaluate(self, server_round: int, arrays: ArrayRecord, *rest: Any) -> Iterable[Message]:
        self._release(arrays)
        return super().configure_evaluate(server_round + self._rounds_before, arrays, *rest)  # type: ignore[no-any-return]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        answered, _ = self._check_and_log_replies(replies, is_train=True, validate=False)
        accepted = [reply.content for reply in answered if self._contribute(reply)]
        status = self._end_round()
        if status["version"] == self._version:
            log(WARNING, "The round was abandoned: it had too few replies, or its result was not finite")
            return None, None
        metrics = None
        if accepted and not status["privacy"]:  # the clients' metrics carry no noise
            metrics = self.train_metrics_aggr_fn(accepted, self.weighted_by_key)
        return self._current(), metrics

    def _current(self) -> ArrayRecord:
        """The session's parameters, in their first order: many clients pair arrays by position."""
        parameters = self.session.parameters()
        self._version = parameters.version
        return ArrayRecord(
            {name: Array(parameters[name]) for name in dict.fromkeys([*self._names, *parameters])}
        )

    def _contribute(self, reply: Message) -> bool:
        node = reply.metadata.src_node_id
        arrays = reply.content.array_records
        metrics = reply.content.metric_records
        try:
            numbers = {
                k: v for record in metrics.values() for k, v in record.items() if not isinstance(v, list)
            }
            if len(arrays) != 1 or self.weighted_by_key not in numbers:
                raise Invalid(f"a reply needs one ArrayRecord, and the metric {self.weighted_by_key!r}")
            self.session.submit(
                parameters=_tensors(*arrays.values()),
                client=str(node),
                base_version=self._version,
                weight=numbers.pop(self.weighted_by_key),
                metrics=numbers,
            )
        except (Invalid, Conflict) as error:
            log(WARNING, "The reply of node %s is left out: %s", node, error.detail)
            return False
        return True

    def _end_round(self) -> dict[str, Any]:
        """Ends the round, unless its quorum has, and returns the status."""
        status = self.session.status()
        if received := status["round"]["received"]:
            needed = status["round"]["min_clients"]
            if status["settings"]["federation"]["min_clients"] is None:
                needed = min(needed, self._sampled)  # The nodes that Flower chose are the round's cohort.
            try:
                status["version"] = (
                    self.session.close_round() if received >= needed else self.session.abandon_round()
                )
            except Conflict:  # Krum and Bulyan cannot work with so few.
                status["version"] = self.session.abandon_round()
        return status
