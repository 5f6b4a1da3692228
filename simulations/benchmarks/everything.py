"""Scaling of each feature through each interface: on a small input, a large one, and one ten times as large.

uv run python simulations/benchmarks/everything.py [FEATURE…]

Searches get 0.1 s, so the rest of each time is due to the input's size. A command's time includes starting Python.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from advisor import generate_decision_frame
from harness import CLI_COMMAND, measure_process, measure_seconds, start_service
from random_networks import generate_network
from stratagem.agent import LocalAgent, Mission, Scope, Settings, load_mission
from stratagem.agent.advisor import Offers, Quotas, Rules, Training, load_table
from stratagem.agent.formats.json_lines import load_run_log, serialize_run_event
from stratagem.agent.model.lowering.compiler import compile_canonical_json
from stratagem.agent.networks import learn, load_network, serialize_network
from stratagem.cli.main import main
from stratagem.cli.rendering.tables import format_table
from stratagem.reports import plan_report
from stratagem.services import Client
from stratagem.simulations import replay, simulate
from stratagem.simulations.episodes import create_episode_world

# The number of pumps, with three nodes each over 8 steps, and about the number of nodes in the network.
SIZES = (3, 100, 1000)
DECISIONS_PER_SIZE = 50
DATA_ROWS_PER_SIZE = 100
MAX_RANKED_ROW_COUNT = 100_000
SETTINGS = Settings(seconds=0.1)
TIME_FLAG = "--seconds 0.1"
PLAN_STEPS = [{"mend_p0": True}] * 8


class Feature(NamedTuple):
    """One feature through its interfaces.

    Attributes:
        command: The command line, after `stratagem`.
        call: Takes an agent and does the same, including reading the files.
        has_rpc: Whether the agent may be a gRPC client.
    """

    command: str
    call: Callable[[Any], object]
    has_rpc: bool = True


class Measurement(NamedTuple):
    """The formatted results for one feature and one size. Times are in seconds."""

    python_seconds: str
    grpc_seconds: str
    command_seconds: str
    command_megabytes: str


def generate_pump_mission(pump_count: int, rng: np.random.Generator) -> dict[str, Any]:
    """Return a maintenance mission that no other benchmark or test uses, so that nothing is tuned on it."""
    pumps = {f"p{index}": {"wear": rng.uniform(0.05, 0.3), "flow": rng.uniform(1, 3)} for index in range(pump_count)}
    running_rules = [
        {"if": {"mend_<pump>": True}, "p": "skill"},
        {"if": {"prev.running_<pump>": False}, "is": False},
        {"if": {"jam_<pump>": True, "frost": True}, "is": False},
        {"if": {"jam_<pump>": True}, "p": 0.4},
        {"is": True},
    ]
    return {
        "horizon": 8,
        "sets": {"pump": pumps},
        "parameters": {"skill": {"beta": [7, 2]}},
        "resources": {"crews": max(pump_count // 8, 1)},
        "actions": {"mend_<pump>": {"cost": 1, "uses": {"crews": 1}}},
        "events": {"frost": {"p": {"uniform": [0.1, 0.4]}}, "jam_<pump>": {"p": "<pump.wear>"}},
        "effects": {"running_<pump>": {"initial": True, "rules": running_rules}},
        "goals": [{"node": "running_<pump>", "at": "1..8", "weight": "<pump.flow>"}],
        "objective": "sum",
        "cost_weight": 1,
    }


def write_inputs(size: int) -> None:
    """Write the input files of all features to the current directory."""
    rng = np.random.default_rng(size)
    Path("mission.json").write_text(json.dumps(generate_pump_mission(size, rng)))
    Path("plan.json").write_text(json.dumps({"steps": PLAN_STEPS}))
    world = create_episode_world(read_mission(), 0, 0)
    Path("log.jsonl").write_text("".join(serialize_run_event(world.advance({})) + "\n" for _ in range(4)))
    network = generate_network(rng, node_count=size + 5, arc_count=size + 5 + size // 10)
    Path("network.bif").write_bytes(serialize_network(network, "network.bif"))
    generate_decision_frame(rng, DECISIONS_PER_SIZE * size, 5).to_csv("decisions.csv", index=False)
    states = rng.integers(3, size=(DATA_ROWS_PER_SIZE * size, 12)).cumsum(axis=1) // 2 % 3
    is_missing = rng.random(states.shape) < 0.05
    pd.DataFrame(states, columns=list("abcdefghijkl")).mask(is_missing).to_csv("data.csv", index=False)


def read_mission() -> Mission:
    """Load the mission file."""
    return load_mission("mission.json")


def read_offers() -> Offers:
    """Load the decisions as choice sets to rank, up to the limit for one request."""
    columns = load_table("decisions.csv").to_dict()
    return Offers.parse({"cases": {name: values[:MAX_RANKED_ROW_COUNT] for name, values in columns.items()}})


def train_advisor(agent: Any) -> None:
    """Create the advisor "a", and train it on the decisions."""
    agent.advisors.create("a", Rules(retrain_after=0, training=Training(model="logit")))
    agent.advisors.import_decisions("a", load_table("decisions.csv"))
    agent.advisors.retrain("a")


def render_report(agent: Any) -> str:
    """Explain the best plan as an HTML page."""
    mission = read_mission()
    return plan_report(mission, agent.explain(mission, None, SETTINGS))


FEATURES = {
    "check": Feature("check mission.json", lambda _: read_mission(), has_rpc=False),
    "plan": Feature(f"plan mission.json {TIME_FLAG}", lambda agent: agent.plan(read_mission(), SETTINGS)),
    "evaluate": Feature(
        f"evaluate mission.json plan.json {TIME_FLAG}",
        lambda agent: agent.evaluate(read_mission(), PLAN_STEPS, SETTINGS),
    ),
    "explain": Feature(
        f"explain mission.json {TIME_FLAG}", lambda agent: agent.explain(read_mission(), None, SETTINGS)
    ),
    "report": Feature(f"explain mission.json {TIME_FLAG} --report report.html", render_report),
    "contingencies": Feature(
        f"contingencies mission.json --event frost --rows 2 {TIME_FLAG}",
        lambda agent: agent.contingencies(read_mission(), SETTINGS, Scope(events=["frost"], rows=2)),
    ),
    "run": Feature(
        f"replay mission.json log.jsonl {TIME_FLAG}",
        lambda agent: replay(agent, read_mission(), load_run_log("log.jsonl"), SETTINGS),
    ),
    "simulate": Feature(
        f"simulate mission.json --episodes 1 {TIME_FLAG}",
        lambda agent: simulate(agent, read_mission(), 1, settings=SETTINGS),
    ),
    "refit": Feature(
        f"refit mission.json log.jsonl {TIME_FLAG}",
        lambda agent: agent.refit(read_mission(), [[event for _, event in load_run_log("log.jsonl")]], SETTINGS),
    ),
    "query": Feature("query network.bif", lambda agent: agent.query(load_network("network.bif"))),
    "convert": Feature(
        "convert network.bif network.xdsl",
        lambda _: serialize_network(load_network("network.bif"), "network.xdsl"),
        has_rpc=False,
    ),
    "learn": Feature("learn data.csv --out learned.bif", lambda _: learn("data.csv"), has_rpc=False),
    "train": Feature("advisor train decisions.csv --out model.json --model logit", train_advisor),
    "rank": Feature("advisor rank model.json decisions.csv", lambda agent: agent.advisors.rank("a", read_offers())),
    "assign": Feature(
        "advisor assign model.json decisions.csv --capacity 5000",
        lambda agent: agent.advisors.assign("a", read_offers(), Quotas(default_capacity=5000)),
    ),
}


def time_call(feature: Feature, agent: Any) -> str:
    """Return the seconds of one call, including the compilation of its mission."""
    compile_canonical_json.cache_clear()
    return f"{measure_seconds(partial(feature.call, agent)):.2f}"


def measure_features(size: int, names: list[str]) -> Iterator[Measurement]:
    """Yield the measurement of each named feature on inputs of one size."""
    with TemporaryDirectory() as directory, start_service() as address, Client(address) as client, chdir(directory):
        write_inputs(size)
        local_agent = LocalAgent()
        if "train" not in names and {"rank", "assign"} & set(names):
            with redirect_stdout(StringIO()):
                main(FEATURES["train"].command.split())
            train_advisor(local_agent)
            train_advisor(client)
        for name in names:
            feature = FEATURES[name]
            python_seconds = time_call(feature, local_agent)
            grpc_seconds = time_call(feature, client) if feature.has_rpc else ""
            usage = measure_process([*CLI_COMMAND, *feature.command.split()])
            yield Measurement(python_seconds, grpc_seconds, f"{usage.seconds:.1f}", f"{usage.peak_megabytes:.0f}")


def print_scaling_table(names: list[str]) -> None:
    """Print one row for each named feature, with the three sizes in each cell."""
    measurements_by_size = [list(measure_features(size, names)) for size in SIZES]
    rows = [["small / large / ten times that", "Python, s", "gRPC, s", "command, s", "command, MB"]]
    for name, *measurements in zip(names, *measurements_by_size, strict=True):
        rows.append([name, *(" / ".join(filter(None, column)) for column in zip(*measurements, strict=True))])
    print(format_table(rows))


if __name__ == "__main__":
    print_scaling_table([name for name in FEATURES if name in sys.argv[1:] or len(sys.argv) == 1])
