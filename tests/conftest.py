"""Fixtures and hooks for all tests."""

import os
import socket
import sys
import uuid
from pathlib import Path

import psycopg
import pytest
from numba.core.dispatcher import Dispatcher

from stratagem.agent import LocalAgent
from stratagem.agent.advisor.models.tree_ensemble import load_kernel as load_advisor_kernel
from stratagem.agent.learning.expectation_step import load_kernel as load_learning_kernel
from stratagem.agent.policy.rules.fitting import load_rule_kernel
from stratagem.agent.warmup import load_kernels
from stratagem.services import Client
from stratagem.simulations import example
from tests.support.environment import PROJECT_ROOT, start_server

DEFAULT_SEED_COUNT = 6


def load_all_kernels():
    load_kernels()
    load_advisor_kernel()
    load_learning_kernel()
    load_rule_kernel()


def count_kernel_signatures():
    """Return the number of compiled signatures of each loaded kernel, by qualified name."""
    modules = [module for name, module in sys.modules.items() if name.startswith("stratagem.")]
    kernels = {value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)}
    return {f"{kernel.__module__}.{kernel.__qualname__}": len(kernel.signatures) for kernel in kernels}


def pytest_configure(config):
    """Compile once, before the xdist workers start."""
    if not hasattr(config, "workerinput"):
        load_all_kernels()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark all but the first seeds of each property test as slow."""
    for item in items:
        seed = item.callspec.params.get("seed", 0) if hasattr(item, "callspec") else 0
        if seed >= DEFAULT_SEED_COUNT:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def assert_no_late_compilation():
    """Fail if the warm-up misses a kernel or an argument type, since a user's decision would wait for the compiler."""
    load_all_kernels()
    counts_after_warmup = count_kernel_signatures()
    yield
    compiled_late = [
        name for name, count in count_kernel_signatures().items() if count != counts_after_warmup.get(name, 0)
    ]
    assert compiled_late == []


@pytest.fixture(scope="session")
def agent():
    return LocalAgent()


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    """The address of a server with a SQLite store, on a thread of this process."""
    with start_server(tmp_path_factory.mktemp("service") / "runs.db") as server_address:
        yield server_address


@pytest.fixture(scope="session")
def client(address):
    with Client(address) as connected_client:
        yield connected_client


@pytest.fixture(params=["agent", "client"])
def any_agent(request):
    """Runs the test twice: in this process, and over gRPC."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def seaport():
    return example("seaport")


@pytest.fixture(scope="session")
def shared():
    """The directory of third-party models and data, which is not part of the project."""
    directory = Path(os.environ.get("STRATAGEM_SHARED", PROJECT_ROOT.parent / "shared"))
    if not directory.is_dir():
        pytest.skip(f"{directory} does not exist; set STRATAGEM_SHARED to the directory of third-party data")
    return directory


@pytest.fixture
def postgres():
    """The URL of an empty PostgreSQL database."""
    server_url = os.environ.get("STRATAGEM_TEST_POSTGRES")
    if not server_url:
        pytest.skip("no PostgreSQL: set STRATAGEM_TEST_POSTGRES to its address, or run `.ci/postgres uv run pytest`")
    database_name = f"test_{uuid.uuid4().hex}"
    separator = "&" if "?" in server_url else "?"
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {database_name}")
        yield f"{server_url}{separator}dbname={database_name}"
        connection.execute(f"DROP DATABASE {database_name} WITH (FORCE)")


@pytest.fixture
def closed_address():
    """A loopback address whose port the test holds without listening, so that connections are refused."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved_socket.getsockname()[1]}"
