"""msr-kernels' Arm kernels, cross-compiled and emulated. On Debian: gcc-aarch64-linux-gnu and qemu-user."""

import shutil
import subprocess
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "plugins/msr-kernels/csrc"
COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER} and {EMULATOR}"
)


@pytest.fixture(scope="module")
def run_on(tmp_path_factory):
    program = tmp_path_factory.mktemp("neon") / "check"
    sources = [Path(__file__).with_name("neon_check.c"), CSRC / "neon.c", CSRC / "plain.c"]
    flags = ["-O3", "-std=gnu11", "-ffp-contract=fast", "-static", f"-I{CSRC}"]
    subprocess.run([COMPILER, *flags, *sources, "-lm", "-o", program], check=True)
    return lambda cpu: subprocess.check_output([EMULATOR, "-cpu", cpu, program], text=True).split()


def test_every_encoding_attention_and_state_equals_the_plain_kernels(run_on):
    distances = list(map(float, run_on("neoverse-n1")))
    assert len(distances) == 11 * 3 + 5 + 2 + 1 and all(distance < 1e-5 for distance in distances)


def test_a_processor_without_dot_products_is_told_apart(run_on):
    assert run_on("cortex-a72") == ["unsupported"]
