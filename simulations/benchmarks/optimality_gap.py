"""The distance of a run's decisions from the optimum, on models with few states.

uv run python simulations/benchmarks/optimality_gap.py [--seconds S] [--evaluations N] [--episodes N]
    [--pomdp DIRECTORY] [--maintenance DIRECTORY] [SECTION[:NAME,…]…]
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from harness import Rows, run_sections
from small_missions import (
    INITIAL_STOCK,
    MEAN_DEMAND,
    compute_inventory_action_values,
    create_inventory_mission,
    create_maintenance_mission,
)
from stratagem.agent import LocalAgent, Mission, Report, Settings, load_mission
from stratagem.simulations import example, simulate

# The optimal average cost of a step, by lead time and penalty (Zipkin, 2008).
INVENTORY_COSTS = {
    (lead_time, penalty): cost
    for penalty, costs in {
        4: (4.041, 4.395, 4.599, 4.729),
        9: (5.438, 6.094, 6.531, 6.836),
        19: (6.676, 7.664, 8.363, 8.887),
        39: (7.836, 9.106, 10.039, 10.794),
    }.items()
    for lead_time, cost in enumerate(costs, 1)
}
INVENTORY_STEP_COUNT = 100  # Measured in each run.
INVENTORY_SOLVE_SECONDS = 30
INVENTORY_HORIZON = 200  # Of the finite form. Its end does not affect the measured steps.
AVERAGING_DISCOUNT = 0.99999  # The value times 1 − discount is then the average reward.
# The best known lower bounds, from SARSOP.
POMDP_VALUES = {
    "Tiger.pomdp": 19.371,
    "1d.pomdp": 1.260,
    "cheese95.pomdp": 3.485,
    "shuttle95.pomdp": 32.889,
    "mini-hall2.pomdp": 2.714,
    "tiger-grid.pomdp": 2.290,
    "Hallway.pomdp": 1.000,
    "Hallway2.pomdp": 0.358,
    "TagAvoid.pomdp": -6.328,
    "TagAvoid.pomdpx": -5.959,
    "RockSample_7_8.pomdpx": 20.885,
}
MAINTENANCE_VALUES = {"single-component.yaml": -40.76, "imprl-2-of-4.json": -138.59, "imprl-4-of-4.json": -747.54}
DECISION_HEADER = ["method", "value", "gap", "start, s"]
EPISODE_HEADER = ["mean payoff", "stderr"]

agent = LocalAgent()


def select_names[Value](values: Mapping[str, Value], options: Namespace) -> Iterator[tuple[str, Value]]:
    """Yield the entries that the command line names, or all if it names none."""
    return ((name, value) for name, value in values.items() if name in (options.missions_filter or values))


def create_settings(options: Namespace) -> Settings:
    """Return the settings of each decision: one core, and the command line's limits or else the default time."""
    return Settings(seconds=options.seconds, evaluations=options.evaluations, cores=1)


def describe_first_decision(mission: Mission, options: Namespace) -> list[str]:
    """Start a run, and return the cells of `DECISION_HEADER`."""
    start_time = perf_counter()
    lookahead = agent.start_run(mission, create_settings(options)).decision.lookahead
    seconds = perf_counter() - start_time
    assert lookahead
    numbers = ["" if number is None else f"{number:.3f}" for number in (lookahead.value, lookahead.gap)]
    return [lookahead.method, *numbers, f"{seconds:.2f}"]


def describe_episodes(mission: Mission, options: Namespace) -> list[str]:
    """Simulate whole runs, and return the cells of `EPISODE_HEADER`."""
    result = simulate(agent, mission, options.episodes, settings=create_settings(options))
    return [f"{result.mean:.2f}", f"{result.stderr or 0:.2f}"]


def measure_inventory_regret(
    mission: Mission, action_values: NDArray[np.float64], options: Namespace, policy_file: bytes | None = None
) -> float:
    """Return a run's mean loss per step, from its first step on, by the optimal `action_values` of its orders.

    The losses of a policy add up to its expected excess cost, and are 0 at each optimal order, whatever the demand.
    """
    run = agent.start_run(mission, create_settings(options), policy_file=policy_file)
    decision = run.decision
    available, *arrivals = [INITIAL_STOCK] + [0] * (action_values.ndim - 2)
    demands = np.random.default_rng(0).poisson(MEAN_DEMAND, INVENTORY_STEP_COUNT)
    losses = []
    for step, demand in enumerate(demands.tolist(), 1):
        order = int(decision.act.get("order", 0))
        values = action_values[available, *arrivals]
        losses.append(values.max() - values[order])
        decision = agent.observe(run.id, Report(step=step, done=decision.act, observed={"demand": str(demand)}))
        arrivals.append(order)
        available = max(available - demand, 0) + arrivals.pop(0)
    return float(np.mean(losses))


def measure_inventory(options: Namespace) -> Rows:
    """The lost-sales inventory, as L<lead time>-p<penalty>: the excess cost of runs, and the result of `solve`."""
    yield ["case", "optimum", "ongoing, %", "finite, %", "solve: cost", "seconds", "its run, %"]
    cases = {f"L{lead_time}-p{penalty}": (lead_time, penalty) for lead_time, penalty in sorted(INVENTORY_COSTS)}
    for name, (lead_time, penalty) in select_names(cases, options):
        optimum = INVENTORY_COSTS[lead_time, penalty]
        action_values = compute_inventory_action_values(penalty, 1, lead_time)
        ongoing = create_inventory_mission(lead_time, penalty, AVERAGING_DISCOUNT)
        finite = create_inventory_mission(lead_time, penalty, 1, INVENTORY_HORIZON)
        regrets = [measure_inventory_regret(mission, action_values, options) for mission in (ongoing, finite)]
        solution = agent.solve(ongoing, Settings(seconds=INVENTORY_SOLVE_SECONDS, cores=1))
        saved_regret = measure_inventory_regret(ongoing, action_values, options, solution.policy_file)
        yield [
            name,
            f"{optimum:.3f}",
            *(f"{100 * regret / optimum:.3f}" for regret in regrets),
            f"{-solution.value.mean * (1 - AVERAGING_DISCOUNT):.3f}",
            f"{solution.seconds:.1f}",
            f"{100 * saved_regret / optimum:.3f}",
        ]


def measure_systems(options: Namespace) -> Rows:
    """The first decision and whole runs of k-out-of-n systems. The last is the example `maintenance`."""
    yield ["system", *DECISION_HEADER, *EPISODE_HEADER]
    missions = {
        "1-of-1": create_maintenance_mission(1, 1, downtime_cost=100),
        "2-of-3": create_maintenance_mission(2, 3, downtime_cost=300),
        "4-of-5": example("maintenance"),
    }
    for name, mission in select_names(missions, options):
        yield [name, *describe_first_decision(mission, options), *describe_episodes(mission, options)]


def measure_pomdp_files(options: Namespace) -> Rows:
    """The first decision on classic POMDP files."""
    yield ["file", "best known", *DECISION_HEADER]
    for name, value in select_names(POMDP_VALUES, options):
        yield [name, f"{value:.3f}", *describe_first_decision(load_mission(options.pomdp / name), options)]


def measure_maintenance_files(options: Namespace) -> Rows:
    """The first decision and whole runs of inspection and repair missions with published values."""
    yield ["file", "best known", *DECISION_HEADER, *EPISODE_HEADER]
    for name, value in select_names(MAINTENANCE_VALUES, options):
        mission = load_mission(options.maintenance / name)
        yield [name, f"{value:.2f}", *describe_first_decision(mission, options), *describe_episodes(mission, options)]


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, help="the time limit of a decision")
    parser.add_argument("--evaluations", type=int, help="the evaluation limit of a decision")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--pomdp", type=Path, help="the directory of the classic POMDP files")
    parser.add_argument("--maintenance", type=Path, help="the directory of the inspection and repair missions")
    sections = {
        "inventory": measure_inventory,
        "systems": measure_systems,
        "pomdp": measure_pomdp_files,
        "maintenance": measure_maintenance_files,
    }
    run_sections(parser, sections, required_options={"pomdp": "pomdp", "maintenance": "maintenance"})
