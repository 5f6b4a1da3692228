"""The quality of point-based value iteration, against published results.

uv run python simulations/benchmarks/point_based.py [--pomdp DIRECTORY] [--maintenance DIRECTORY] [--episodes N]
    [SECTION[:NAME,…]…]
"""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from time import perf_counter, process_time
from typing import NamedTuple

import numpy as np

from harness import Rows, is_overrun, run_sections
from pomdp_files import measure_loading
from stratagem.agent import LocalAgent, Mission, Report, Settings, load_mission
from stratagem.agent.execution.planners.flat_policy import FlatSolution, get_initial_belief
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.policy.loading import load_policy
from stratagem.agent.policy.methods.flat_models import FlatPolicy
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.solvers.problem import SparseBelief, Transitions
from stratagem.agent.tabular.solvers.query import Query


class PublishedResult(NamedTuple):
    """The lower bounds of SARSOP on a file: the best known, and that after `cpu_seconds` on one core."""

    best_bound: float
    timed_bound: float | None = None
    cpu_seconds: float = 0.0
    solve_seconds: float = 10.0


PUBLISHED_RESULTS = {
    "Tiger.pomdp": PublishedResult(19.371),
    "1d.pomdp": PublishedResult(1.260),
    "cheese95.pomdp": PublishedResult(3.485),
    "shuttle95.pomdp": PublishedResult(32.889),
    "mini-hall2.pomdp": PublishedResult(2.714),
    "tiger-grid.pomdp": PublishedResult(2.290, 2.037, 10),
    "Hallway.pomdp": PublishedResult(1.000, 0.960, 8),
    "Hallway2.pomdp": PublishedResult(0.358, 0.240, 7),
    "TagAvoid.pomdp": PublishedResult(-6.328, -6.328, 20),
    "TagAvoid.pomdpx": PublishedResult(-5.959, -5.959, 19),
    "RockSample_7_8.pomdpx": PublishedResult(20.885, 20.885, 11),
    "RockSample_11_11.pomdpx": PublishedResult(20.975, 20.975, 61, solve_seconds=60),
}
# The costs of the k-out-of-4 systems are SARSOP's, from `baselines.yaml` of https://github.com/prateekbhustali/imprl.
BEST_COSTS = {"single": 40.76, "1-of-4": 50.41, "2-of-4": 138.59, "3-of-4": 303.93, "4-of-4": 747.54}
COMPONENT_COUNT = 4
SOLVE_TIME_FRACTION = 0.45  # Of SARSOP's time. The rest of the half is for loading the file.
DECISION_SECONDS = 0.1
REFERENCE_SECONDS = 4.0

agent = LocalAgent()


def select_files(options: Namespace) -> dict[str, PublishedResult]:
    """Return the results of the files that the command line names, or of all."""
    return {name: PUBLISHED_RESULTS[name] for name in options.missions_filter or PUBLISHED_RESULTS}


def describe_solution(path: Path, settings: Settings, published_bound: float) -> list[str]:
    """Load a file anew and solve it. Return the published bound, the policy's value, the upper bound and the times."""
    start_time = process_time()
    solution = agent.solve(measure_loading(path)[0], settings)
    return [
        path.name,
        f"{published_bound:.3f}",
        f"{solution.value.mean:.3f} ± {solution.value.stderr:.3f}",
        f"{solution.upper_bound:.3f}",
        f"{solution.seconds:.1f}",
        f"{process_time() - start_time:.1f}",
    ]


def measure_best_values(options: Namespace) -> Rows:
    """`solve` on all cores. Target: within 1% of the best known lower bound."""
    yield ["file", "best known", "value", "upper bound", "seconds", "CPU seconds"]
    for name, result in select_files(options).items():
        yield describe_solution(options.pomdp / name, Settings(seconds=result.solve_seconds), result.best_bound)


def measure_speed(options: Namespace) -> Rows:
    """`solve` on one core. Target: SARSOP's lower bound in half of its CPU time."""
    yield ["file", "SARSOP", "value", "upper bound", "seconds", "CPU seconds", "SARSOP's CPU seconds"]
    for name, result in select_files(options).items():
        if result.timed_bound is not None:
            settings = Settings(seconds=SOLVE_TIME_FRACTION * result.cpu_seconds, cores=1)
            yield [*describe_solution(options.pomdp / name, settings, result.timed_bound), f"{result.cpu_seconds:g}"]


def load_system(directory: Path, name: str) -> Mission:
    """Return the mission of a key of `BEST_COSTS`. The k-out-of-4 systems differ only in when they fail."""
    if name == "single":
        return load_mission(directory / "single-component.yaml")
    document = json.loads((directory / "imprl-2-of-4.json").read_text())
    required_count = int(name.partition("-")[0])
    document["effects"]["outage"]["rules"][0]["if"]["at_least"] = COMPONENT_COUNT - required_count + 1
    return Mission.parse(document)


def sample_successor(
    transitions: Transitions, belief: SparseBelief, action: int, rng: np.random.Generator
) -> tuple[int, SparseBelief]:
    """Return an observation that follows `action` in `belief`, and the posterior."""
    entries, entry_counts = transitions.list_entries(transitions.executed_rows[belief.states, action])
    weights = belief.probabilities.repeat(entry_counts) * transitions.probability[entries]
    observations = transitions.observation[entries]
    observation = int(rng.choice(observations, p=weights / weights.sum()))
    posterior = np.bincount(transitions.next_state[entries], weights * (observations == observation))
    states = np.flatnonzero(posterior)
    return observation, SparseBelief(states, posterior[states] / posterior.sum())


def estimate_run_value(mission: Mission, reference: FlatSolution, seed: int, decision_seconds: list[float]) -> float:
    """Simulate a run, append the time of each later decision, and return an unbiased estimate of the run's value.

    The alpha vectors of `reference` serve as a control variate, and the run does not see them. The estimate is the sum,
    over the steps, of the selected action's value minus the belief's. The first belief's is left out.
    """
    flat = reference.flat
    solver = reference.solver
    assert solver.point_based
    problem = solver.problem
    actions = [flat.describe_action(action) for action in range(problem.action_count)]
    rng = np.random.default_rng(seed)
    run = agent.start_run(mission, Settings(seconds=DECISION_SECONDS, cores=1, seed=seed))
    act = run.decision.act
    belief = get_initial_belief(flat)
    value = 0.0
    for step, stage in enumerate(problem.stages):
        action = actions.index(act)
        query = Query(step, belief, np.zeros(problem.action_count))
        residual = solver.evaluate_actions(query, ComputeBudget(max_evaluations=1), rng)[1].lower[action]
        if step > 0:
            vectors = solver.point_based.layers[step].vectors
            count = vectors.counts[solver.point_based.partition.blocks.block_by_state[belief.states[0]]]
            residual -= (belief.probabilities @ vectors.values[belief.states, :count]).max()
        value += problem.discount**step * residual
        observation, belief = sample_successor(stage.transitions, belief, action, rng)
        start_time = perf_counter()
        act = agent.observe(
            run.id, Report(step=step + 1, done=act, observed=flat.describe_observation(observation))
        ).act
        decision_seconds.append(perf_counter() - start_time)
    return value


def measure_runs(options: Namespace) -> Rows:
    """The cost of runs at 0.1 s a decision on one core, without a policy file. Target: within 2% of the best known."""
    yield ["system", "best known", "run", "excess", f"solve, {REFERENCE_SECONDS:g} s", "overruns"]
    for name in options.missions_filter or BEST_COSTS:
        mission = load_system(options.maintenance, name)
        solution = agent.solve(mission, Settings(seconds=REFERENCE_SECONDS, cores=1))
        policy = load_policy(compile_mission(mission), solution.policy_file).policy
        assert isinstance(policy, FlatPolicy)
        times: list[float] = []
        costs = -np.array(
            [estimate_run_value(mission, policy.solution, seed, times) for seed in range(options.episodes)]
        )
        yield [
            name,
            f"{BEST_COSTS[name]:.2f}",
            f"{costs.mean():.2f} ± {costs.std(ddof=1) / np.sqrt(len(costs)):.2f}",
            f"{costs.mean() / BEST_COSTS[name] - 1:.1%}",
            f"{-solution.value.mean:.2f} ± {solution.value.stderr:.2f}",
            f"{sum(is_overrun(seconds, DECISION_SECONDS) for seconds in times)} of {len(times)}",
        ]


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--pomdp", type=Path, help="the directory of the classic POMDP files")
    parser.add_argument("--maintenance", type=Path, help="the directory of the inspection and repair missions")
    sections = {"best": measure_best_values, "speed": measure_speed, "runs": measure_runs}
    run_sections(parser, sections, required_options={"best": "pomdp", "speed": "pomdp", "runs": "maintenance"})
