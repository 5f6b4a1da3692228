"""Measures how much value a short decision list loses against the policy that `solve` finds."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

from harness import Rows, run_sections
from stratagem.agent import LocalAgent, Mission, Settings, load_mission
from stratagem.formatting.values import format_estimate
from stratagem.simulations import example

EXAMPLE_NAMES = ("inventory", "maintenance", "fleet", "storm", "seaport")


def compare_with_policies(missions: Iterable[tuple[str, Mission]], options: Namespace) -> Rows:
    """Solve each of the named `missions`, and yield the values of its policy and of its decision list."""
    yield ["mission", "method", "policy", "decision list", "rules"]
    agent = LocalAgent()
    for name, mission in missions:
        solution = agent.solve(mission, Settings(seconds=options.seconds), rules=options.rules)
        assert solution.rules
        values = (format_estimate(value.mean, value.stderr) for value in (solution.value, solution.rules.value))
        yield [name, solution.method, *values, str(len(solution.rules.rules))]


def measure_examples(options: Namespace) -> Rows:
    """The examples."""
    return compare_with_policies(((name, example(name)) for name in EXAMPLE_NAMES), options)


def measure_files(options: Namespace) -> Rows:
    """The mission files of a directory."""
    paths = sorted(path for path in options.files.iterdir() if path.suffix in (".yaml", ".json"))
    return compare_with_policies(((path.name, load_mission(path)) for path in paths), options)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="the time limit of each solve")
    parser.add_argument("--rules", type=int, default=8, help="the greatest number of rules")
    parser.add_argument("--files", type=Path, help="a directory of mission files")
    run_sections(parser, {"examples": measure_examples, "files": measure_files}, required_options={"files": "files"})
