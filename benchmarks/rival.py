"""The best rival that keeps its state: torch RPC over TCP, fused Adam, and an fsynced `torch.save`."""

import multiprocessing
import os
import tempfile
import warnings
from pathlib import Path

from benchmarks import models
from benchmarks.timing import timed
from tests.support.processes import free_port

_state = {}


def measure(size, durable, **timing):
    """Runs the server and the client in processes of their own, and returns the client's `Timing`."""
    context, port = multiprocessing.get_context("spawn"), free_port()
    results = context.SimpleQueue()
    ranks = [
        context.Process(target=_run, args=(rank, port, size, durable, timing, results)) for rank in (0, 1)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0
    return results.get()


def _run(rank, port, size, durable, timing, results):
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="ERROR")
    warnings.simplefilter("ignore")
    import torch
    from torch.distributed import rpc

    tensors = [torch.from_numpy(array) for array in models.tensors(size).values()]
    with tempfile.TemporaryDirectory() as folder:
        if rank == 0:
            torch.serialization.set_crc32_options(False)  # its fastest setting
            optimizer = torch.optim.Adam(tensors, fused=True)
            _state.update(
                torch=torch, parameters=tensors, optimizer=optimizer, folder=durable and Path(folder)
            )
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=f"tcp://127.0.0.1:{port}", _transports=["uv"], _channels=["basic"]
        )
        rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        if rank == 1:
            results.put(timed(lambda: rpc.rpc_sync("rank0", _step, (tensors,)), **timing))
        rpc.shutdown()


def _step(gradients):
    parameters, optimizer, folder = _state["parameters"], _state["optimizer"], _state["folder"]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()
    if folder:
        with open(folder / "next", "wb") as file:
            _state["torch"].save((parameters, optimizer.state_dict()), file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(folder / "next", folder / "saved")
    return parameters
