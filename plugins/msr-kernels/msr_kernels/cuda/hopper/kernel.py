# mypy: disable-error-code="import-not-found, import-untyped"
"""Compiles and launches a kernel, with the compiler and the bindings that torch brings."""

import ctypes
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor
from triton.runtime.cache import get_cache_manager


class Kernel:
    """The function `name` of `name.cu`, on the current device. It may start early, and takes its turn."""

    def __init__(self, name: str, macros: Mapping[str, object], threads: int, shared_bytes: int) -> None:
        lines = [f"#define {macro} {value}" for macro, value in macros.items()]
        lines += [Path(__file__).with_name(file).read_text("utf-8") for file in ("common.cuh", f"{name}.cu")]
        module = _checked(driver.cuModuleLoadData(_compiled_once("\n".join(lines).encode())))
        self._function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        self._threads, self._shared_bytes = threads, shared_bytes
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        """Each argument is a tensor or None, a number of 32 bits, or a `tensor_map`."""
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes, config.attrs, config.numAttrs = self._shared_bytes, [early], 1
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        values = [_for_c(argument) for argument in arguments]
        table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        _checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(table), 0))


def tensor_map(slices: Tensor, lines: int) -> Any:
    """For the copy engine: `lines` at a time from bf16 `[slices, lines, 64]`, and zeros past its ends."""
    return _checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            3,
            slices.data_ptr(),
            [driver.cuuint64_t(size) for size in reversed(slices.shape)],
            [driver.cuuint64_t(2 * slices.stride(axis)) for axis in (1, 0)],
            [driver.cuuint32_t(size) for size in (64, lines, 1)],
            [driver.cuuint32_t(1)] * 3,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _for_c(argument: Any) -> Any:
    if isinstance(argument, driver.CUtensorMap):
        return (ctypes.c_char * 128).from_address(argument.getPtr())
    if isinstance(argument, int | float):
        return ctypes.c_int(argument) if isinstance(argument, int) else ctypes.c_float(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


def _compiled_once(source: bytes) -> bytes:
    """Kept with Triton's kernels."""
    cache = get_cache_manager(hashlib.sha256(source + bytes(nvrtc.nvrtcVersion()[1:])).hexdigest())
    return Path(cache.get_file("kernel.cubin") or cache.put(_compiled(source), "kernel.cubin")).read_bytes()


def _compiled(source: bytes) -> bytes:
    program = _checked(nvrtc.nvrtcCreateProgram(source, b"kernel.cu", 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=sm_90a", b"-std=c++17"])[0]:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"a kernel could not be compiled: {log.decode()}")
        binary = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(results: tuple[Any, ...]) -> Any:
    if results[0]:
        raise RuntimeError(f"CUDA failed with {results[0].name}")
    return results[-1]
