"""The processors available to this process."""

import os


def count_cpus() -> int:
    """Return the number of logical CPUs that this process may run on."""
    return os.process_cpu_count() or 1
