"""Loads or compiles all kernels ahead of time, so that no request pays for compilation from its time limit.

numba compiles a kernel at its first call, so the warm-up solves tiny missions that reach every kernel with every
argument type. On an empty cache, a second process runs this module and compiles some kernels in parallel.
"""

import logging
import subprocess
import sys
from contextlib import suppress
from functools import cache
from threading import Lock
from time import perf_counter
from typing import Any, override

import numpy as np
from numba.core import event

from stratagem.agent.execution.planners.interface import Planner
from stratagem.agent.execution.planners.value_function import ValueFunctionPlanner
from stratagem.agent.execution.run_service import RunService
from stratagem.agent.inference.rare_events.cross_entropy import sample_scenarios
from stratagem.agent.inference.rare_events.frechet_bounds import bound_marginals
from stratagem.agent.lookahead.decomposition.solver import prepare_decomposed_solution
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.model.schema.mission import Mission
from stratagem.agent.requests import Genetics, Report, Settings
from stratagem.agent.runtime.arrays import to_int_array
from stratagem.agent.runtime.cancellation import CancellationToken
from stratagem.agent.runtime.garbage_collection import freeze_live_objects, pause_garbage_collection
from stratagem.agent.search.planner import compute_initial_belief, iterate_plans
from stratagem.agent.storage import MemoryStore
from stratagem.agent.tabular.factored.backup import load_backup_kernels
from stratagem.agent.tabular.flattening import FlatteningOptions, get_flat_model
from stratagem.agent.tabular.relevance import load_relevance_kernels
from stratagem.agent.tabular.solvers.solver import load_solver_kernels
from stratagem.agent.tabular.step_network import get_step_network

_logger = logging.getLogger("stratagem")
_warmup_lock = Lock()

# The smallest mission with an action, an uncertain parameter, and evidence about a hidden variable.
_MISSION = {
    "actions": {"act": {}},
    "events": {"hidden": {"p": {"beta": [1, 2]}}},
    "effects": {
        "sensor": {"parents": ["hidden"], "table": [0.4, 0.6]},
        "success": {"parents": ["hidden", "act"], "table": [0.1, 0.2, 0.3, 0.4]},
    },
    "observed": {"sensor": "true"},
    "goals": [{"node": "success"}],
}
_BELIEF_TREE_MISSION = _MISSION | {"horizon": 3}
# The belief tree does not support chance constraints, so one forces rollouts.
_ROLLOUT_MISSION = _BELIEF_TREE_MISSION | {"constraints": [{"node": "success", "min": 0}]}
_WEAKLY_COUPLED_MISSION = {
    "horizon": 2,
    "sets": {"unit": "1..2"},
    "actions": {"act_<unit>": {}},
    "rewards": {"starts": "sum([act_<unit>])"},
}
_VALUE_FUNCTION_MISSION = {
    "horizon": 3,
    "actions": {"act": {}},
    "effects": {"success": {"parents": ["prev.success", "act"], "table": [0.1, 0.2, 0.3, 0.4]}},
    "rewards": {"gain": "success"},
}
_FLAT_MISSION = {"events": {"success": {"p": 0.5}}, "goals": [{"node": "success"}]}

_TIMED_SETTINGS = Settings(seconds=0.001)
_MEAN_FIELD_SETTINGS = Settings(evaluations=4, method="factored", search="genetic", genetics=Genetics(generations=2))
_ANNEALING_SETTINGS = Settings(evaluations=400, method="sampled", search="local")
_LOOKAHEAD_SETTINGS = Settings(evaluations=12)


class _CompilationListener(event.Listener):  # type: ignore[misc]
    """At the first compilation, logs a notice and starts the second process.

    Attributes:
        start_time: The `perf_counter` value at the first compilation, or None if all kernels came from the cache.
        worker: The second process, if it was started.
    """

    def __init__(self) -> None:
        self.start_time: float | None = None
        self.worker: subprocess.Popen[bytes] | None = None

    @override
    def on_start(self, _: Any) -> None:
        if self.start_time is not None:
            return
        self.start_time = perf_counter()
        _logger.warning("Compiling the kernels. This happens once, and takes under a minute…")
        with suppress(OSError):  # Without the worker, this process compiles everything.
            self.worker = subprocess.Popen(
                [sys.executable, "-Pm", __name__],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    @override
    def on_end(self, _: Any) -> None:
        pass


def load_kernels() -> None:
    """Load the planning and execution kernels from the cache, or compile them. Later calls return at once."""
    with _warmup_lock:
        _run_warmup_once()


@cache
@pause_garbage_collection()
def _run_warmup_once() -> None:
    """Call every kernel. Those that the worker compiles come last, when they are in the cache."""
    listener = _CompilationListener()
    with event.install_listener("numba:compile", listener):
        _plan_mission(_MISSION, _TIMED_SETTINGS)
        _plan_mission(_MISSION, _MEAN_FIELD_SETTINGS)
        _run_first_step(_MISSION, _TIMED_SETTINGS)
        _load_rare_event_kernels()
        flat = get_flat_model(compile_mission(Mission.parse(_FLAT_MISSION)), FlatteningOptions())
        load_relevance_kernels(get_step_network(flat.model))
        load_solver_kernels()
        prepare_decomposed_solution(compile_mission(Mission.parse(_WEAKLY_COUPLED_MISSION)))
        load_backup_kernels()
        if listener.worker:
            listener.worker.wait()
        _plan_mission(_MISSION, _ANNEALING_SETTINGS)
        _run_first_step(_BELIEF_TREE_MISSION, _LOOKAHEAD_SETTINGS)
        _run_first_step(_ROLLOUT_MISSION, _LOOKAHEAD_SETTINGS)
        _run_first_step(_VALUE_FUNCTION_MISSION, _LOOKAHEAD_SETTINGS, ValueFunctionPlanner())
    freeze_live_objects(collect_first=listener.start_time is not None)
    if listener.start_time is not None:
        _logger.warning("Compiled in %.0f s.", perf_counter() - listener.start_time)


def _plan_mission(mission: dict[str, Any], settings: Settings) -> None:
    """Search for a plan, and discard it."""
    model = compile_mission(Mission.parse(mission))
    next(iterate_plans(model, settings, CancellationToken(), with_improvements=False))


def _run_first_step(mission: dict[str, Any], settings: Settings, planner: Planner | None = None) -> None:
    """Start a run in a temporary store, and complete its first step."""
    run_service = RunService(MemoryStore(), planner=planner)
    token = CancellationToken()
    run = run_service.start_run(compile_mission(Mission.parse(mission)), settings, None, token)
    run_service.submit_event(run.id, Report(step=1, done={}), token)


def _load_rare_event_kernels() -> None:
    """Call these kernels directly, since only a mission that is too wide for exact inference would reach them."""
    model = compile_mission(Mission.parse(_MISSION))
    rng = np.random.default_rng(0)
    plan_matrix = model.actions.make_idle_plan()
    engine = compute_initial_belief(model, rng).build_engine(plan_matrix, model.objective.predicate_variables)
    probabilities = engine.sample_parameters(1, 1, rng).probabilities
    bound_marginals(engine.graph, plan_matrix.reshape(1, -1), probabilities, np.ones(1))
    zero_indices = np.zeros(len(engine.graph.probability), np.int64)
    sample_scenarios(engine.graph, plan_matrix.ravel(), probabilities, zero_indices, np.ones(1), to_int_array(()), 0)


if __name__ == "__main__":
    with pause_garbage_collection():
        _plan_mission(_MISSION | {"observed": {}}, _ANNEALING_SETTINGS)
        _run_first_step(_VALUE_FUNCTION_MISSION, _LOOKAHEAD_SETTINGS, ValueFunctionPlanner())
