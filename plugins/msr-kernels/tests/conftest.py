import pytest

from msr_kernels import _linear, attention, cpu


@pytest.fixture(params=[*cpu.instruction_sets(), "not built"])
def code(request, monkeypatch):
    """Runs a test on each instruction set, and as if there had been no C compiler."""
    if request.param == "not built":
        for module in (_linear, attention):
            monkeypatch.setattr(module, "is_built", lambda: False)
    else:
        monkeypatch.setattr(cpu, "instruction_sets", lambda: [request.param])
    return request.param
