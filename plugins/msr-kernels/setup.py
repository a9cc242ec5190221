"""Builds the native CPU step. Where that fails, the plugin installs without it."""

from pathlib import Path

from setuptools import Extension, setup

step = Extension(
    "msr_kernels.cpu",
    sources=sorted(path.as_posix() for path in Path("csrc").glob("*.c")),
    depends=sorted(path.as_posix() for path in Path("csrc").glob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-O3", "-g0", "-std=gnu11", "-pthread", "-fvisibility=hidden", "-ffp-contract=fast"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[step], options={"bdist_wheel": {"py_limited_api": "cp311"}})
