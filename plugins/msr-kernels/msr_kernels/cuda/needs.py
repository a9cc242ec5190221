"""Whether the kernels can run. Unlike the other modules here, this one imports without Triton."""

import functools
import importlib.util
import logging
import os
import shutil

import torch

_log = logging.getLogger("msr_kernels")


def kernels_run_on(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda" or dtype != torch.bfloat16:
        return False
    needs = {
        "an NVIDIA card of compute capability 8.0 or later": (
            torch.version.cuda and torch.cuda.get_device_capability(device) >= (8, 0)
        ),
        "the triton package": importlib.util.find_spec("triton"),
        "a C compiler for Triton": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),
    }
    if missing := [need for need, met in needs.items() if not met]:
        _log.warning(
            "without %s, the GPU's kernels cannot run, and torch's slower code does", " and ".join(missing)
        )
    return not missing


@functools.cache
def hopper_kernels_run_on(device: torch.device) -> bool:
    if torch.cuda.get_device_capability(device) != (9, 0):
        return False
    if importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"):
        return True
    _log.warning("without the cuda-bindings package, slower kernels run on this card")
    return False
