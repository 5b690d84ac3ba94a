"""The ranks of torch.distributed that share a session. The lowest writes to it, and tells the others."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from gradwire import codec
from gradwire.dtypes import Tensor
from gradwire.errors import Conflict, Error
from gradwire.parameters import Parameters
from gradwire.torch._arrays import checksum, to_array, to_tensor
from gradwire.torch._weights import Gradients


class Alone:
    """A process that has its session to itself."""

    count = 1
    own = 0  # This process's place among the ranks.

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, in order."""
        return [value]

    def on_leader[T](self, act: Callable[[], T]) -> T:
        """Runs `act` on one rank, and gives every rank its result or its error."""
        return act()

    def tensors_from_leader(self, act: Callable[[], Parameters]) -> Parameters:
        """`on_leader`, for tensors."""
        return act()

    def require_same(self, weights: Mapping[str, Tensor]) -> None:
        """Raises on every rank unless they all hold these weights."""

    def merge(self, gradients: Gradients, parameters: Mapping[str, torch.Tensor]) -> None:
        """Makes `gradients` the mean over the ranks."""


def _digest(arrays: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: checksum(array) for name, array in arrays.items()}


class Ranks(Alone):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.count = dist.get_world_size(group)
        self.own = dist.get_rank(group)

    def gather[T](self, value: T) -> list[T]:
        values = [value] * self.count
        dist.all_gather_object(values, value, self._group)
        return values

    def on_leader[T](self, act: Callable[[], T]) -> T:
        outcome: list[Any] = [None]
        try:
            if self.own == 0:
                outcome = [act()]
        except Exception as error:
            outcome = [error if isinstance(error, Error) else Error(f"the leading rank failed: {error!r}")]
        dist.broadcast_object_list(outcome, group=self._group, group_src=0)
        if isinstance(outcome[0], Error):
            raise outcome[0]
        result: T = outcome[0]
        return result

    def tensors_from_leader(self, act: Callable[[], Parameters]) -> Parameters:
        bodies = []

        def pack() -> int:
            reply = act()
            rows = {codec.tagged("rows", name): indices for name, indices in reply.rows.items()}
            bodies.append(codec.pack(reply.info, reply | rows))
            return bodies[0].size

        size = self.on_leader(pack)
        body = bodies[0] if bodies else np.empty(size, np.uint8)
        dist.broadcast(torch.from_numpy(body), group=self._group, group_src=0)
        return Parameters.from_body(body)

    def require_same(self, weights: Mapping[str, Tensor]) -> None:
        digests = self.gather(_digest(weights))
        for digest in digests:
            if differing := digest.items() ^ digests[0].items():
                raise Conflict(
                    f"the ranks that share this session hold different values of {min(differing)[0]!r}. "
                    "Start and edit the weights alike on all of them, as DistributedDataParallel needs, "
                    "or give each shard a session of its own"
                )

    def merge(self, gradients: Gradients, parameters: Mapping[str, torch.Tensor]) -> None:
        digests = self.gather((_digest(gradients.values), _digest(gradients.rows)))
        if all(digest == digests[0] for digest in digests):
            return  # DistributedDataParallel has averaged them
        for name, parameter in parameters.items():
            if sparse := [name in rows for values, rows in digests if name in values]:
                self._average(gradients, name, parameter, all(sparse))

    def _average(self, gradients: Gradients, name: str, parameter: torch.Tensor, sparse: bool) -> None:
        """A rank that has no gradient counts as zero."""
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        if name in gradients.values:
            values = to_tensor(gradients.values[name], parameter).to(dtype) / self.count
        else:
            shape = (0, *parameter.shape[1:]) if sparse else parameter.shape
            values = torch.zeros(shape, dtype=dtype, device="cpu")
        if sparse or name in gradients.rows:
            rows = torch.tensor(gradients.rows.pop(name, ()), dtype=torch.int64, device="cpu")
            values = torch.sparse_coo_tensor(rows[None], values, parameter.shape, check_invariants=True)
            values = values.coalesce() if sparse else values.to_dense()
        dist.all_reduce(values, group=self._group)
        if sparse:
            gradients.rows[name] = to_array(values._indices()[0])
            values = values._values()
        gradients.values[name] = to_array(values)


def sharing(name: str) -> Alone:
    """The ranks that name this session. Every rank must ask, since they compare names."""
    if not (dist.is_available() and dist.is_initialized()):
        return Alone()
    # Over gloo whatever the job's backend, because all that the ranks exchange is on the host.
    world: Any = dist.new_group(backend="gloo")
    names = Ranks(world).gather(name)
    teams = [[rank for rank, own in enumerate(names) if own == each] for each in dict.fromkeys(names)]
    if len(teams) > 1:
        world, _ = dist.new_subgroups_by_enumeration(teams, backend="gloo")
    return Ranks(world) if names.count(name) > 1 else Alone()
