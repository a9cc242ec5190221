"""The runner `smolvlm.encoder`, which is msr-llm's `llm.vision` under SmolVLM's name."""

import attrs

import msr_framework as msr
import msr_llm

__all__: list[str] = []


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    runners = {runner.name: runner for runner in msr_llm.msr_runners()}
    return [attrs.evolve(runners["llm.vision"], name="smolvlm.encoder")]
