"""Paths of the project, and ways to start its command line and its server."""

import sys
from pathlib import Path

from stratagem.services.server.config import ServerSettings
from stratagem.services.server.lifecycle import run_server

PROJECT_ROOT = Path(__file__).parents[2]
CLI_COMMAND = [sys.executable, "-m", "stratagem.cli"]


def start_server(store, **options):
    """Return a context manager that serves on a thread of this process and gives the address."""
    return run_server(ServerSettings.parse({"listen": "127.0.0.1:0", "store": store, "drain_seconds": 2} | options))
