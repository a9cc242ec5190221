"""Quick arithmetic for any model, and the command `msr cache`."""

from collections.abc import Callable

import msr_framework as msr

__all__: list[str] = []


def _cache(arguments: list[str]) -> int:
    """List or clear the cache of converted models."""
    from msr_kernels.converted.command import main

    return main(arguments)


@msr.hookimpl
def msr_commands() -> dict[str, Callable[[list[str]], int]]:
    return {"cache": _cache}
