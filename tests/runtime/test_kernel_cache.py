"""The kernel cache serves only machine code that was compiled from the current sources."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

KERNEL_SOURCE = """
from stratagem.agent.runtime.jit import kernel
from stratagem.cache_probe.constants import FACTOR


@kernel
def scale(operand):
    return FACTOR * operand.value
"""
CONSTANTS_SOURCE = """
from collections import namedtuple

FACTOR = {factor}
{class_name} = namedtuple("{class_name}", "value")
OPERAND = {class_name}(1)
"""
PROGRAM = """
from stratagem.cache_probe.constants import OPERAND
from stratagem.cache_probe.kernels import scale

print(scale(OPERAND), sum(scale.stats.cache_hits.values()))
"""


def run_kernel(directory, factor, class_name="Operand"):
    """Return the kernel's result and its number of cache hits, in a new process."""
    package = directory / "stratagem" / "cache_probe"
    package.mkdir(parents=True, exist_ok=True)
    (package / "kernels.py").write_text(KERNEL_SOURCE)
    (package / "constants.py").write_text(CONSTANTS_SOURCE.format(factor=factor, class_name=class_name))
    command = [sys.executable, "-B", "-c", PROGRAM]
    output = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout
    return tuple(map(int, output.split()))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))


def test_unchanged_sources_hit_the_cache(tmp_path):
    run_kernel(tmp_path, factor=2)
    assert run_kernel(tmp_path, factor=2) == (2, 1)


def test_editing_an_imported_constant_invalidates_the_cache(tmp_path):
    run_kernel(tmp_path, factor=2)
    assert run_kernel(tmp_path, factor=3) == (3, 0)


def test_renaming_an_argument_class_invalidates_the_cache(tmp_path):
    run_kernel(tmp_path, factor=2)
    assert run_kernel(tmp_path, factor=2, class_name="RenamedOperand") == (2, 0)
