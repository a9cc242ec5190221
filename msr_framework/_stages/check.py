"""Holding a built stage against the hook specs."""

from __future__ import annotations

import inspect

import pluggy

from .interface import IStage

_manager = pluggy.PluginManager("msr")
#: Method name to its parameters. They are compared here, since pluggy accepts swapped or missing ones.
_SPECS = {
    name: list(inspect.signature(method).parameters)[1:]
    for name, method in vars(IStage).items()
    if _manager.parse_hookspec_opts(IStage, name) is not None
}


def defines(stage: IStage, hook: str) -> bool:
    return inspect.getattr_static(stage, hook) is not vars(IStage)[hook]


def stage_faults(stage: IStage) -> list[str]:
    faults = []
    for name, wanted in _SPECS.items():
        method = getattr(stage, name)
        if not callable(method):
            faults.append(f"its attribute '{name}' hides the hook of that name")
        elif inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
            faults.append(f"{name} must be a plain method, not a coroutine or a generator")
        elif (found := list(inspect.signature(method).parameters)) != wanted:
            faults.append(f"{name}({', '.join(found)}) must be {name}({', '.join(wanted)})")
    if not defines(stage, "step") and not defines(stage, "step_cohort"):
        faults.append("it defines neither step(seat) nor step_cohort(seats)")
    return faults
