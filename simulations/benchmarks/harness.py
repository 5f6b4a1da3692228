"""What all benchmarks share: timing, server processes, and the command line that selects sections."""

import gc
import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

from stratagem.agent import Mission, load_mission
from stratagem.cli.rendering.tables import format_table

BENCHMARK_DIRECTORY = Path(__file__).parent
CAMPAIGN_DIRECTORY = BENCHMARK_DIRECTORY / "campaign"
CLI_COMMAND = [sys.executable, "-m", "stratagem.cli"]
ECHO_METHOD = "/Bare/Echo"

Rows = Iterator[list[str]]
"""A table, whose first row is the header."""
Section = Callable[[Namespace], Rows]
"""One measurement. It takes the parsed command line, and its docstring is printed as the caption."""

# A child process inherits its parent's peak memory, so this small program starts the one to measure.
_MEASURING_PROGRAM = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], capture_output=True, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_RSS_UNITS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10


class ProcessUsage(NamedTuple):
    """The wall-clock time and the peak resident memory of a whole process."""

    seconds: float
    peak_megabytes: float


class ServerProcess(NamedTuple):
    """A running server, and the HOST:PORT on which it listens."""

    process: subprocess.Popen[str]
    address: str


def load_campaign(name: str) -> Mission:
    """Return a campaign mission, such as "l-1"."""
    return load_mission(CAMPAIGN_DIRECTORY / f"{name}.yaml")


def measure_seconds(job: Callable[[], object]) -> float:
    """Call `job` and return its wall-clock time."""
    start_time = perf_counter()
    job()
    return perf_counter() - start_time


def measure_process(command: list[str], **environment: str) -> ProcessUsage:
    """Run `command` with additional environment variables, and return its resource usage."""
    output = subprocess.check_output([sys.executable, "-c", _MEASURING_PROGRAM, *command], env=os.environ | environment)
    seconds, peak_rss = map(float, output.split())
    return ProcessUsage(seconds, peak_rss / _RSS_UNITS_PER_MEGABYTE)


def is_overrun(seconds: float, time_limit: float) -> bool:
    """Return whether a decision that took `seconds` exceeded `time_limit` by more than both 10% and 5 ms."""
    return seconds > max(1.1 * time_limit, time_limit + 0.005)


def format_milliseconds(seconds: float) -> str:
    """Return a duration in milliseconds, with decimals below 100 ms."""
    return f"{seconds * 1000:,.2f} ms" if seconds < 0.1 else f"{seconds * 1000:,.0f} ms"


@contextmanager
def _start_listener(command: list[str]) -> Iterator[ServerProcess]:
    """Start a program that prints its address at the end of its first line, and kill it at the end of the context."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield ServerProcess(process, process.stdout.readline().split()[-1])
        finally:
            process.kill()


@contextmanager
def start_server_process(store: str, *flags: str, listen: str = "127.0.0.1:0") -> Iterator[ServerProcess]:
    """Run `stratagem serve` on `store` with further `flags`, and kill it at the end of the context."""
    command = [*CLI_COMMAND, "serve", "--listen", listen, "--store", store, "--log-level", "warning", *flags]
    with _start_listener(command) as server:
        yield server


@contextmanager
def start_echo_server() -> Iterator[str]:
    """Run the baseline server, which implements `ECHO_METHOD`, and give its address."""
    with _start_listener([sys.executable, str(BENCHMARK_DIRECTORY / "echo_server.py")]) as server:
        yield server.address


@contextmanager
def create_store_path() -> Iterator[str]:
    """Give a path for a temporary SQLite store on the project's disk, since a commit to tmpfs would cost nothing."""
    with TemporaryDirectory(dir=BENCHMARK_DIRECTORY) as directory:
        yield f"{directory}/runs.db"


@contextmanager
def start_service() -> Iterator[str]:
    """Run `stratagem serve` with its default logging on a temporary SQLite store, and give its address."""
    with (
        create_store_path() as store,
        _start_listener([*CLI_COMMAND, "serve", "--listen", "127.0.0.1:0", "--store", store]) as server,
    ):
        yield server.address


def run_sections(
    parser: ArgumentParser, sections: Mapping[str, Section], required_options: Mapping[str, str] | None = None
) -> None:
    """Parse the command line, and print the table of each section that it names.

    A section is written `NAME` or `NAME:MISSION,…`, and receives that list as `options.missions_filter`.

    Args:
        parser: Has the benchmark's own options.
        sections: By name.
        required_options: For each section that needs outside data, the option that gives its directory. The other
            sections run by default.
    """
    required_options = required_options or {}
    parser.add_argument("sections", nargs="*", default=[name for name in sections if name not in required_options])
    options = parser.parse_args()
    gc.freeze()
    for argument in options.sections:
        name, _, mission_names = argument.partition(":")
        if name not in sections:
            parser.error(f"no section {name!r}; use one of: {', '.join(sections)}")
        if name in required_options and not getattr(options, required_options[name]):
            parser.error(f"section {name} needs --{required_options[name]} DIRECTORY")
        options.missions_filter = mission_names.split(",") if mission_names else []
        print(f"{name}: {sections[name].__doc__}\n\n{format_table(sections[name](options))}\n", flush=True)
