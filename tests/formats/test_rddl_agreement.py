"""Missions from RDDL against pyRDDLGym: random models, the competitions' domains, and whole runs."""

import json
import subprocess

import pytest

from rddl_agreement import compare_trajectory
from rddl_episodes import play_episode
from rddl_oracle import ARCHIVE_DIRECTORY, RddlOracle
from stratagem.agent import Settings, load_mission
from stratagem.agent.errors import InvalidInput
from stratagem.agent.model.lowering.compiler import compile_mission
from tests.support.environment import CLI_COMMAND
from tests.support.rddl_models import RandomModelWriter

COMPETITIONS = ARCHIVE_DIRECTORY / "competitions"
DEFAULT_DOMAINS = ("IPPC2011/Elevators/POMDP", "IPPC2018/PushYourLuck")
OTHER_FINITE_DOMAINS = (
    *("arcade/Eight", "arcade/Sudoku", "arcade/TowerOfHanoi", "or/Knapsack", "or/TSP"),
    *("rddlsim/Logistics", "rddlsim/Pizza", "rddlsim/Sidewalk"),
)


def find_files(directory):
    """Return the domain and the first instance in a directory."""
    return directory / "domain.rddl", min(directory.glob("instance*.rddl"))


def list_competition_domains():
    """Return a parameter for each finite competition domain. WildlifePreserve has a domain file for each instance."""
    directories = sorted(path.parent for path in COMPETITIONS.glob("IPPC201?/**/instance1.rddl"))
    names = [directory.relative_to(COMPETITIONS).as_posix() for directory in directories]
    return [pytest.param(name, marks=() if name in DEFAULT_DOMAINS else pytest.mark.slow) for name in names]


def assert_agreement(domain, instance, max_steps, seed=0):
    model = compile_mission(load_mission(domain, instance=instance))
    agreement = compare_trajectory(model, RddlOracle(domain, instance, seed), max_steps, seed)
    assert agreement.step_count > 0
    assert agreement.mismatch_count == 0
    assert agreement.probability_error < 1e-9
    assert agreement.max_z_score < 5
    assert agreement.reward_error < 1e-9


@pytest.mark.parametrize("seed", [*range(4), *range(12, 40)])
def test_random_model_agrees_with_the_simulator(seed, tmp_path):
    path = tmp_path / "model.rddl"
    path.write_text(RandomModelWriter(seed).write())
    assert_agreement(path, None, 5, seed)


@pytest.mark.parametrize("name", list_competition_domains())
def test_competition_domain_agrees_with_the_simulator(name):
    assert_agreement(*find_files(COMPETITIONS / name), 10)


@pytest.mark.slow
def test_wide_normalized_weights_agree_with_the_simulator():
    assert_agreement(*find_files(COMPETITIONS / "IPPC2018/WildlifePreserve/p11"), 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_FINITE_DOMAINS)
def test_other_finite_domain_agrees_with_the_simulator(name):
    assert_agreement(*find_files(ARCHIVE_DIRECTORY / name), 6)


@pytest.mark.parametrize(
    "domain", sorted(COMPETITIONS.glob("IPPC2023/*/domain.rddl")), ids=lambda path: path.parent.name
)
def test_continuous_competition_domain_is_refused_by_name(domain):
    with pytest.raises(InvalidInput, match=r"domain\.rddl:\d+: [\w-]+: real-valued state fluents are not supported"):
        load_mission(domain, instance=domain.with_name("instance1.rddl"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["IPPC2011/Navigation/POMDP", "IPPC2018/WildlifePreserve/p1"])
def test_run_plays_a_whole_episode_with_legal_actions(agent, name):
    domain, instance = find_files(COMPETITIONS / name)
    oracle = RddlOracle(domain, instance, seed=0)
    result = play_episode(agent, load_mission(domain, instance=instance), oracle, Settings(evaluations=50))
    assert (result.step_count, result.illegal_count) == (oracle.horizon, 0)


@pytest.mark.slow
def test_run_command_plays_until_termination_with_legal_actions():
    domain, instance = find_files(ARCHIVE_DIRECTORY / "or/TSP")
    oracle = RddlOracle(domain, instance, seed=0)
    command = [*CLI_COMMAND, "run", domain, "--instance", instance, "--evaluations", "50", "--json"]
    terminations = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        while (decision := json.loads(process.stdout.readline()))["step"] is not None:
            assert oracle.is_legal(decision["act"])
            transition = oracle.take_step(decision["act"])
            terminations.append(transition.is_terminal)
            report = {"step": decision["step"], "observed": transition.observed, "done": decision["act"]}
            print(json.dumps(report), file=process.stdin, flush=True)
    assert terminations == [False, False, True]
