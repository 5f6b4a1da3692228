"""Runs episodes in other processes: on this machine's cores with joblib, or on the workers of a Dask cluster.

Each worker process has its own `LocalAgent`, and uses one core for each decision. An episode's world depends only on
its index, so the results do not depend on which worker runs it. They are yielded in order.
"""

import gc
import pickle
from collections import deque
from collections.abc import Iterator
from functools import cache
from typing import Any

from stratagem.agent import InvalidInput, LocalAgent, StratagemError, Unavailable
from stratagem.simulations.episodes import Episode, Experiment

_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 30  # Until the cluster's first worker is available.
_MAX_PENDING_EPISODE_COUNT = 2000  # Submitted to the scheduler before their results are read.


def run_in_processes(experiment: Experiment, episode_indices: range, process_count: int) -> Iterator[list[Episode]]:
    """Yield the result of `experiment.run_policies` for each episode, computed by local worker processes."""
    from joblib import Parallel, delayed  # It is slow to import.

    serialized = _serialize_for_workers(experiment)
    tasks = (delayed(_run_in_worker)(serialized, index) for index in episode_indices)
    yield from Parallel(process_count, return_as="generator")(tasks)


def run_on_cluster(experiment: Experiment, episode_indices: range, address: str) -> Iterator[list[Episode]]:
    """Yield the result of `experiment.run_policies` for each episode, computed by a Dask cluster.

    Dask repeats the episodes of a worker that is lost.

    Raises:
        InvalidInput: Dask is not installed.
        Unavailable: The scheduler at `address` or its workers failed.
    """
    try:
        from distributed import Client
    except ImportError:
        raise InvalidInput("requires the `cluster` extra; install `.[cluster]`", ("cluster",)) from None
    try:
        with Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False) as client:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
            # A task, unlike scattered data, is recomputed if the worker that holds it is lost.
            serialized = client.submit(bytes, _serialize_for_workers(experiment), pure=False)
            futures: deque[Any] = deque()
            for index in episode_indices:
                futures.append(client.submit(_run_in_worker, serialized, index, pure=False))
                if len(futures) > _MAX_PENDING_EPISODE_COUNT:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
    except StratagemError:
        raise
    except Exception as error:
        hint = "check its address, and that its workers have this version of Stratagem"
        raise Unavailable(f"failed ({type(error).__name__}); {hint}", ("cluster",)) from error


def _serialize_for_workers(experiment: Experiment) -> bytes:
    """Pickle `experiment`, limited to one core for each decision."""
    settings = experiment.settings.model_copy(update={"cores": 1})
    return pickle.dumps(experiment._replace(settings=settings))


@cache
def _get_worker_agent() -> LocalAgent:
    """Return this process's agent."""
    agent = LocalAgent()
    gc.freeze()  # Later collections then skip the objects of the imported modules.
    return agent


def _run_in_worker(serialized_experiment: bytes, episode_index: int) -> list[Episode]:
    experiment: Experiment = pickle.loads(serialized_experiment)
    return experiment.run_policies(_get_worker_agent(), episode_index)
