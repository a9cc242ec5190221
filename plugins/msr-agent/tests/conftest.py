import sys
from pathlib import Path

import pytest

import msr_framework as msr

TOYS = Path(__file__).parent / "toys"


@pytest.fixture
def toys():
    """The module that the topology runs."""
    module = sys.modules[msr.FunctionName(f"{TOYS}/agent_toys.py:add").load().__module__]
    module.ran.clear()
    module.asked.clear()
    return module


@pytest.fixture
def load(toys):
    engines = []

    def load(*tools, **config):
        config |= {"tools": [f"agent_toys.py:{name}" for name in tools]} if tools else {}
        overrides = {f"stages.agent.config.{key}": value for key, value in config.items()}
        engines.append(msr.Engine.load(TOYS, overrides=overrides))
        return engines[-1]

    yield load
    for engine in engines:
        engine.close()
