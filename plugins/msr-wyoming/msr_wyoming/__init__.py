"""`msr wyoming`: transcription and speech for Home Assistant. Importing this does not import `wyoming`."""

from collections.abc import Callable

import msr_framework as msr
from msr_wyoming._command import wyoming as _wyoming

__all__ = ["msr_commands"]


@msr.hookimpl
def msr_commands() -> dict[str, Callable[[list[str]], int]]:
    return {"wyoming": _wyoming}
