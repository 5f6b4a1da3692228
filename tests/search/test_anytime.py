"""Evaluation limits, seeds, start plans, cancellation and streamed improvements."""

import json
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from pytest import approx

from stratagem.agent import InvalidInput, Settings
from tests.support.environment import CLI_COMMAND
from tests.support.search_problems import CAMPAIGN_DIRECTORY, load_campaign


def dump_without_time(plan):
    return plan.model_dump(exclude={"seconds"})


@pytest.fixture(scope="module")
def seaport_plan_count(agent, seaport):
    return agent.plan(seaport).evaluations


def test_exhaustive_search_with_exactly_enough_evaluations_is_optimal(agent, seaport, seaport_plan_count):
    assert agent.plan(seaport, Settings(search="exhaustive", evaluations=seaport_plan_count)).optimal


def test_truncated_exhaustive_search_is_not_optimal(agent, seaport, seaport_plan_count):
    plan = agent.plan(seaport, Settings(search="exhaustive", evaluations=seaport_plan_count - 1))
    assert not plan.optimal
    assert plan.evaluations == seaport_plan_count - 1


@pytest.mark.parametrize("search", ["auto", "genetic"])
def test_concurrent_searches_depend_only_on_their_seeds(agent, search):
    def plan_with_seed(seed):
        return dump_without_time(agent.plan(load_campaign("s-1"), Settings(evaluations=1500, seed=seed, search=search)))

    random_state = random.getstate()
    with ThreadPoolExecutor(3) as executor:
        first, other_seed, same_seed = executor.map(plan_with_seed, [1, 2, 1])
    assert first == same_seed
    assert first != other_seed
    assert random.getstate() == random_state


def test_search_starts_from_the_given_plan(agent):
    mission = load_campaign("s-1")
    good_plan = agent.plan(mission, Settings(evaluations=5000))
    warm_plan = agent.plan(mission, Settings(evaluations=10, start=[{"steps": good_plan.steps}]))
    cold_plan = agent.plan(mission, Settings(evaluations=10))
    assert warm_plan.value.mean == approx(good_plan.value.mean, abs=0.02)
    assert cold_plan.value.mean < good_plan.value.mean - 0.1


def test_cancelled_search_returns_its_incumbent(agent):
    cancel = Event()
    plans = agent.stream_plans(load_campaign("s-1"), Settings(seconds=3600), cancel)
    first_plan = next(plans)
    cancel.set()
    *_, last_plan = plans
    assert last_plan.violated == []
    assert last_plan.evaluations < first_plan.evaluations + 20_000


def test_stream_of_improvements_ends_with_the_result(any_agent):
    mission = load_campaign("s-1")
    settings = Settings(evaluations=4000)
    first_plan, *_, last_plan = any_agent.stream_plans(mission, settings)
    assert first_plan.value.mean < last_plan.value.mean
    assert dump_without_time(last_plan) == dump_without_time(any_agent.plan(mission, settings))


def test_mission_too_wide_for_exact_inference_is_sampled(agent):
    plan = agent.plan(load_campaign("l-1"), Settings(evaluations=3000))
    assert plan.method == "sampled"
    assert plan.violated == []
    assert plan.value.stderr > 0
    assert any(plan.steps)


def test_exact_method_is_rejected_for_a_wide_mission(agent):
    with pytest.raises(InvalidInput, match="too wide"):
        agent.plan(load_campaign("l-1"), Settings(method="exact"))


@pytest.mark.slow
def test_interrupted_command_prints_its_incumbent():
    arguments = [*CLI_COMMAND, "plan", str(CAMPAIGN_DIRECTORY / "l-1.yaml"), "--seconds", "3600", "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "best so far" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    plan = json.loads(stdout)
    assert process.returncode == 0
    assert "Stopped early" in stderr
    assert plan["violated"] == []
    assert plan["value"]["mean"] > 0
