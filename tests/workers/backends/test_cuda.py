"""The CUDA kernels compile, which needs no GPU; and what only a GPU can show."""

import ctypes
import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest

from gradwire_workers.backends import select
from gradwire_workers.backends.cuda.source import axis_sum_source, copy_source, kernel_source, sum_source
from gradwire_workers.rules import resolve
from tests.workers.backends.variants import KERNELS
from tests.workers.rules.trainer import Tensor

SOURCES = {
    "copy": copy_source(),
    "axis-float32": axis_sum_source("float32"),
    "axis-float64": axis_sum_source("float64"),
    "sum-float32": sum_source("float32"),
    "sum-float64": sum_source("float64"),
    **{f"update-{i}": kernel_source(kernel.program) for i, kernel in enumerate(KERNELS)},
}


@pytest.fixture(scope="module")
def nvrtc():
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations if package else []
    paths = sorted(path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.*"))
    if not paths:
        pytest.skip("needs the nvidia-cuda-nvrtc package")
    for builtins in paths[-1].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)  # NVRTC opens it by name, and its folder is on no search path
    return ctypes.CDLL(paths[-1])


def compile_to_ptx(nvrtc, code):
    """Compiles as CuPy does, down to machine code for the oldest card that CUDA 13 knows."""

    def read(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    program = ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), b"kernel.cu", 0, None, None) == 0
    try:
        options = (ctypes.c_char_p * 2)(b"-arch=sm_75", b"-ftz=true")
        assert nvrtc.nvrtcCompileProgram(program, len(options), options) == 0, read("ProgramLog")
        return read("PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@pytest.mark.parametrize("name", SOURCES)
def test_every_kernel_compiles_and_keeps_ieee_arithmetic(nvrtc, name):
    source = SOURCES[name]
    ptx = compile_to_ptx(nvrtc, source.code)
    assert ".entry run" in ptx
    if "pow(" not in source.code:
        assert not re.findall(r"\.ftz|fma\.|\.approx", ptx)


@pytest.mark.gpu
def test_auto_takes_the_gpu(cuda):
    assert select("auto").name == cuda.name == "cuda:0"
    assert cuda.memory_bytes > 0


@pytest.mark.gpu
def test_a_kernel_is_ready_only_once_compiled(cuda):
    fresh = select("cuda")
    for name in ("adam", "lamb"):
        update = Tensor(fresh, resolve({"name": name}), np.ones(3)).update(np.ones(3))
        assert not fresh.ready([update])
        assert fresh.run([update]) == [True] and fresh.ready([update])


@pytest.mark.gpu
def test_running_out_of_memory_is_a_memory_error(cuda):
    with pytest.raises(MemoryError):
        cuda.full((2 * cuda.memory_bytes,), 0, np.float32)
    assert cuda.sum_squares([cuda.full((4,), 2, np.float32)]) == [16]
