"""The RDDL instances of the planning competitions: load times, and agreement with pyRDDLGym.

uv run python simulations/benchmarks/planning_models.py [--instances 1,5] [SECTION[:DOMAIN,…]…]

A DOMAIN is any part of a directory's name in rddlrepository, such as `IPPC2018` or `SysAdmin/POMDP`.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import median
from time import process_time

from harness import Rows, run_sections
from rddl_agreement import compare_trajectory
from rddl_oracle import DOMAIN_FILE_NAME, RddlOracle, find_competition_instances
from stratagem.agent import load_mission
from stratagem.agent.model.lowering.compiler import compile_mission


def list_instances(options: Namespace, default_numbers: str) -> dict[str, list[Path]]:
    """Return the selected instance files of each domain. Empty `default_numbers` select all."""
    return find_competition_instances(options.missions_filter, options.instances or default_numbers)


def measure_load_seconds(instance: Path) -> float:
    """Return the CPU time to parse, ground and compile an instance."""
    start_time = process_time()
    load_mission(instance.with_name(DOMAIN_FILE_NAME), instance=instance)
    return process_time() - start_time


def measure_loading(options: Namespace) -> Rows:
    """Measure the CPU time to parse, ground and compile each instance."""
    yield ["domain", "instances", "median", "slowest"]
    seconds = {
        domain: list(map(measure_load_seconds, instances)) for domain, instances in list_instances(options, "").items()
    }
    seconds["all"] = [value for values in seconds.values() for value in values]
    for domain, values in seconds.items():
        yield [domain, str(len(values)), f"{median(values):.2f} s", f"{max(values):.2f} s"]


def measure_agreement(options: Namespace) -> Rows:
    """Compare exact probabilities, rewards, legality and termination with pyRDDLGym along random trajectories."""
    yield ["domain", "steps", "probability error", "z-score if sampled", "reward error", "mismatches"]
    for domain, instances in list_instances(options, "1,5,10").items():
        results = []
        for instance in instances:
            domain_file = instance.with_name(DOMAIN_FILE_NAME)
            model = compile_mission(load_mission(domain_file, instance=instance))
            oracle = RddlOracle(domain_file, instance, options.seed)
            results.append(compare_trajectory(model, oracle, oracle.horizon, options.seed))
        yield [
            domain,
            str(sum(result.step_count for result in results)),
            f"{max(result.probability_error for result in results):.1e}",
            f"{max(result.max_z_score for result in results):.1f}",
            f"{max(result.reward_error for result in results):.1e}",
            str(sum(result.mismatch_count for result in results)),
        ]


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--instances", help="instance numbers; by default all to load, and 1,5,10 to compare")
    parser.add_argument("--seed", type=int, default=0)
    run_sections(parser, {"loading": measure_loading, "agreement": measure_agreement})
