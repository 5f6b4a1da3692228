"""Static Bayesian networks beside pyAgrum: reading files, small missions, and the experiments of Faulkner's paper.

uv run python simulations/benchmarks/networks.py [--files DIRECTORY] [--missions DIRECTORY] [SECTION…]
"""

import json
from argparse import ArgumentParser, Namespace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np
import yaml

from harness import Rows, format_milliseconds, measure_seconds, run_sections
from pyagrum_baseline import PyAgrumPlanner
from random_networks import STATES, generate_network, generate_network_mission
from stratagem.agent import LocalAgent, Plan, Settings, load_mission, parse_mission
from stratagem.agent.networks import load_network

PAPER_EVALUATION_COUNT = 1000
TIMED_BASELINE_PLAN_COUNT = 20  # The time for the paper's count is extrapolated from these.
MAX_BASELINE_NODE_COUNT = 500

agent = LocalAgent()


class ScalingTrial(NamedTuple):
    """The results on one random network. `baseline_seconds` is NaN if the network is too large for pyAgrum."""

    load_seconds: float
    intervention_plan: Plan
    evidence_plan: Plan
    baseline_seconds: float


def measure_file_loading(options: Namespace) -> Rows:
    """Load and query network files. Target: each loads in under 0.5 s, and matches `expected.json` to 1e-6."""
    yield ["format", "files", "slowest load", "slowest first query of all nodes", "largest error"]
    expected_by_file = json.loads((options.files / "expected.json").read_text())
    for file_format in sorted({Path(name).parent.name for name in expected_by_file}):
        names = [name for name in expected_by_file if name.startswith(f"{file_format}/")]
        load_seconds = []
        query_seconds = []
        errors = [0.0]
        for name in names:
            start_time = perf_counter()
            network = load_network(options.files / name)
            load_end_time = perf_counter()
            marginals = agent.query(network).marginals
            query_seconds.append(perf_counter() - load_end_time)
            load_seconds.append(load_end_time - start_time)
            for node, expected in expected_by_file[name].get("marginals", {}).items():
                errors += [abs(marginals[node][state] - probability) for state, probability in expected.items()]
        times = map(format_milliseconds, (max(load_seconds), max(query_seconds)))
        yield [file_format, str(len(names)), *times, f"{max(errors):.0e}"]


def compare_with_enumeration(options: Namespace) -> Rows:
    """Time whole calls on a loaded mission. Target: a proved optimum, 100 times faster than enumeration in pyAgrum."""
    yield ["mission", "pyAgrum", "ours", "ratio", "proved", "off the optimum", "off pyAgrum's"]
    for name, optimum in json.loads((options.missions / "optima.json").read_text()).items():
        path = options.missions / f"{name}.yaml"
        mission = load_mission(path)
        baseline = PyAgrumPlanner(load_network(path.parent / yaml.safe_load(path.read_text())["network"]), mission)
        start_time = perf_counter()
        baseline_value = baseline.search_exhaustively()
        baseline_seconds = perf_counter() - start_time
        seconds = median(measure_seconds(partial(agent.plan, mission)) for _ in range(5))
        plan = agent.plan(mission)
        yield [
            name,
            f"{baseline_seconds:.2f} s",
            format_milliseconds(seconds),
            f"{baseline_seconds / seconds:,.0f}",
            str(plan.optimal),
            f"{abs(plan.value.mean - optimum['mean']):.0e}",
            f"{abs(plan.value.mean - baseline_value):.0e}",
        ]


def compare_on_large_networks(options: Namespace) -> Rows:
    """Plan on 200 nodes, 220 arcs, 40 actions and 3 objectives: we get 0.1 s, and DEAP with pyAgrum 10 s."""
    yield ["actions", "networks", "proved", "better", "equal", "worse", "worst gap", "longest"]
    for action_mode in ("intervention", "evidence"):
        plans = []
        advantages = []
        for seed in range(options.seed, options.seed + options.networks):
            rng = np.random.default_rng(seed)
            network = generate_network(rng, node_count=200, arc_count=220)
            mission = parse_mission(generate_network_mission(rng, network, 40, 3, action_mode))
            plan = agent.plan(mission, Settings(seconds=0.1))
            baseline = PyAgrumPlanner(network, mission)
            plans.append(plan)
            advantages.append(baseline.score_actions(plan.steps[0]) - baseline.search_genetically(10, seed))
        signs = np.sign(np.round(advantages, 8)).tolist()
        yield [
            action_mode,
            str(len(plans)),
            str(sum(plan.optimal for plan in plans)),
            *(str(signs.count(sign)) for sign in (1, 0, -1)),
            f"{max(0, -min(advantages)):.0e}",
            format_milliseconds(max(plan.seconds for plan in plans)),
        ]


def run_scaling_trial(node_count: int, arc_count: int, seed: int) -> ScalingTrial:
    """Plan on one random network, with actions as interventions and as evidence."""
    rng = np.random.default_rng(seed)
    network = generate_network(rng, node_count, arc_count)
    intervention_data = generate_network_mission(rng, network, node_count // 5, 1, "intervention")
    evidence_data = generate_network_mission(rng, network, node_count // 5, 1, "evidence")
    start_time = perf_counter()
    intervention_mission = parse_mission(intervention_data)
    load_seconds = perf_counter() - start_time
    evidence_mission = parse_mission(evidence_data)
    intervention_plan = agent.plan(intervention_mission)
    evidence_plan = agent.plan(evidence_mission, Settings(evaluations=PAPER_EVALUATION_COUNT))

    baseline_seconds = np.nan
    if node_count <= MAX_BASELINE_NODE_COUNT:
        baseline = PyAgrumPlanner(network, evidence_mission)
        random_plans = [
            {name: str(rng.choice(STATES)) for name in evidence_mission.actions}
            for _ in range(TIMED_BASELINE_PLAN_COUNT)
        ]
        sample_seconds = measure_seconds(lambda: list(map(baseline.score_actions, random_plans)))
        baseline_seconds = sample_seconds * PAPER_EVALUATION_COUNT / TIMED_BASELINE_PLAN_COUNT
    return ScalingTrial(load_seconds, intervention_plan, evidence_plan, baseline_seconds)


def measure_scaling(options: Namespace) -> Rows:
    """Use one objective and a fifth of the nodes as actions. Medians of 9, with 1 s or the paper's 1,000 plans."""
    yield ["nodes", "arcs", "load", "interventions", "proved", "as evidence", "proved", "pyAgrum, 1,000 plans"]
    for node_count, arcs_per_node in product((10, 20, 50, 200, 500, 2000), (1.2, 1.3)):
        arc_count = round(node_count * arcs_per_node)
        trials = [run_scaling_trial(node_count, arc_count, seed) for seed in range(options.seed, options.seed + 9)]
        baseline_seconds = median(trial.baseline_seconds for trial in trials)
        yield [
            f"{node_count:,}",
            f"{arc_count:,}",
            format_milliseconds(median(trial.load_seconds for trial in trials)),
            format_milliseconds(median(trial.intervention_plan.seconds for trial in trials)),
            str(sum(trial.intervention_plan.optimal for trial in trials)),
            format_milliseconds(median(trial.evidence_plan.seconds for trial in trials)),
            str(sum(trial.evidence_plan.optimal for trial in trials)),
            "" if np.isnan(baseline_seconds) else format_milliseconds(baseline_seconds),
        ]


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=Path, help="a directory of networks, with their expected.json")
    parser.add_argument("--missions", type=Path, help="a directory of static missions, with their optima.json")
    parser.add_argument("--networks", type=int, default=10)
    parser.add_argument("--seed", type=int, default=100)
    sections = {
        "files": measure_file_loading,
        "missions": compare_with_enumeration,
        "large": compare_on_large_networks,
        "scaling": measure_scaling,
    }
    run_sections(parser, sections, {"files": "files", "missions": "missions"})
