"""A run follows its policy file, says when it plans online instead, and keeps the policy in its store."""

import json
from contextlib import closing

import pytest

from stratagem.agent import Amendment, InvalidInput, LocalAgent, Mission, Report, Settings, parse_mission
from stratagem.agent.execution import run_state
from stratagem.agent.execution.planners.lookahead_base import DecisionContext
from stratagem.agent.lookahead.rollout import rollout_model
from stratagem.services.stores import open_store
from stratagem.simulations import replay, simulate
from tests.support.lookahead_missions import SENSING
from tests.support.policy_missions import (
    CONSTRAINED,
    FOLLOWING,
    MACHINE,
    MISSION_BY_METHOD,
    ONGOING_KEYS,
    SOLVING,
    solve_by_decision_list,
)

BREAKDOWN = Report(step=1, observed={"broken": "true"}, done={})
REPAIR = {"repair": "true"}


def replace_rules(mission, rules):
    """Return a policy file for `mission` with the decision list `rules`."""
    document = json.loads(solve_by_decision_list(mission, Settings(evaluations=1)).policy_file)
    return json.dumps(document | {"parameters": {"rules": rules}}).encode()


def start_run(agent, solved, settings=FOLLOWING):
    return agent.start_run(solved.mission, settings, policy_file=solved.policy_file)


def test_every_decision_of_an_episode_is_from_the_policy(agent, solved):
    episodes = {}
    simulate(
        agent, solved.mission, 1, settings=FOLLOWING, policy_file=solved.policy_file, on_episode=episodes.setdefault
    )
    assert {decision.policy_source for decision in episodes[0].decisions if decision.step} == {"saved"}


def test_run_without_a_policy_file_has_no_policy_source(agent, machine):
    assert "policy_source" not in agent.start_run(machine.mission, FOLLOWING).decision.model_dump()


@pytest.mark.parametrize("solved", sorted(MISSION_BY_METHOD.keys() - {"open-loop"}), indirect=True)
def test_start_skips_the_usual_precomputation(agent, solved, monkeypatch):
    monkeypatch.setattr(run_state, "prepare_solutions", None)
    assert start_run(agent, solved).decision.policy_source == "saved"


def test_decision_from_alpha_vectors_builds_no_rollout_model(agent, monkeypatch):
    sensor = {"seen": {"when": {"inspect": True}}}
    effects = {"broken": MACHINE["effects"]["broken"] | sensor}
    mission = Mission.parse(MACHINE | {"actions": {"repair": {}, "inspect": {}}, "effects": effects})
    policy_file = agent.solve(mission, SOLVING).policy_file
    monkeypatch.setattr(rollout_model, "RolloutModel", None)
    assert agent.start_run(mission, SOLVING, policy_file=policy_file).decision.pruned == []


def test_saved_plan_with_constraints_replans_at_any_time_limit(agent, monkeypatch):
    mission = Mission.parse(MACHINE | {"constraints": [{"node": "broken", "at": 4, "max": 0.9}]})
    document = json.loads(agent.solve(mission, SOLVING).policy_file)
    policy_file = json.dumps(document | {"parameters": {"steps": [{}, {}, {}, REPAIR]}}).encode()
    monkeypatch.setattr(DecisionContext, "has_time_to_search", False)
    run = agent.start_run(mission, SOLVING, policy_file=policy_file)
    assert agent.observe(run.id, BREAKDOWN).act == REPAIR


def test_saved_plan_leaves_a_run_its_dynamic_programming(agent, machine):
    document = json.loads(machine.policy_file) | {"method": "open-loop", "parameters": {"steps": [{}] * 4}}
    run = agent.start_run(machine.mission, SOLVING, policy_file=json.dumps(document).encode())
    assert run.decision.lookahead.gap == 0


def test_tiny_time_limit_follows_even_a_bad_policy(agent):
    mission = Mission.parse(MACHINE)
    policy_file = replace_rules(mission, [{"action": "repair", "state": "true", "unless": ["prev.broken == 'true'"]}])
    run = agent.start_run(mission, FOLLOWING, policy_file=policy_file)
    decision = agent.observe(run.id, BREAKDOWN)
    assert [run.decision.act, decision.act] == [REPAIR, {}]


def test_more_time_improves_on_a_bad_policy(agent):
    mission = Mission.parse(MACHINE)
    run = agent.start_run(mission, SOLVING, policy_file=replace_rules(mission, []))
    decision = agent.observe(run.id, BREAKDOWN)
    assert (decision.act, decision.policy_source) == (REPAIR, "saved")


@pytest.mark.parametrize(("calm", "expected_act"), [("true", {"sail": "true"}), ("false", {})])
def test_early_observation_selects_the_first_action(any_agent, waiting, calm, expected_act):
    decision = any_agent.observe(start_run(any_agent, waiting).id, Report(step=1, observed={"calm": calm}))
    assert (decision.act, decision.policy_source) == (expected_act, "saved")


def test_deviation_from_a_policy_graph_plans_online(agent, waiting):
    report = Report(step=1, observed={"calm": "true", "across": "false"}, done={})
    assert agent.observe(start_run(agent, waiting).id, report).policy_source == "online"


def test_deviation_from_an_open_loop_plan_plans_online(agent):
    mission = Mission.parse(CONSTRAINED)
    run = agent.start_run(mission, FOLLOWING, policy_file=agent.solve(mission, SOLVING).policy_file)
    assert agent.observe(run.id, Report(step=1, done={"attempt": "true"})).policy_source == "online"


@pytest.mark.parametrize("keys", [{}, ONGOING_KEYS])
def test_amended_mission_is_planned_online(agent, keys):
    mission = Mission.parse(MACHINE | keys)
    run = agent.start_run(mission, SOLVING, policy_file=agent.solve(mission, SOLVING).policy_file)
    assert agent.observe(run.id, BREAKDOWN).act == REPAIR
    decision = agent.amend_run(run.id, Amendment(set={"rewards.repairs": "-100 * repair"}))
    assert (decision.act, decision.policy_source) == ({}, "online")


def test_online_decision_has_the_usual_precomputation(agent):
    mission = Mission.parse(MACHINE | ONGOING_KEYS)
    run = agent.start_run(mission, FOLLOWING, policy_file=replace_rules(mission, []))
    decision = agent.amend_run(run.id, Amendment.parse({"forbid": {"step": 2, "act": REPAIR}}))
    assert decision.lookahead.method == "exact"


def test_policy_applies_again_after_a_pinned_step(agent, machine):
    run = start_run(agent, machine)
    pinned = agent.amend_run(run.id, Amendment.parse({"pin": {"step": 1, "act": REPAIR}}))
    later = agent.observe(run.id, Report(step=1, observed={"broken": "false"}, done=REPAIR))
    assert (pinned.act, pinned.policy_source, later.policy_source) == (REPAIR, "online", "saved")


def test_refitted_parameter_is_planned_online(agent):
    mission = Mission.parse(MACHINE | {"events": {"storm": {"p": {"beta": [0.1, 2]}}}})
    run = agent.start_run(mission, FOLLOWING, policy_file=solve_by_decision_list(mission).policy_file)
    usual = agent.observe(run.id, Report(step=1, observed={"storm": "false"}, done={}, what_if=True))
    surprising = agent.observe(run.id, Report(step=1, observed={"storm": "true"}, done={}))
    assert [usual.policy_source, surprising.policy_source] == ["saved", "online"]


@pytest.mark.parametrize("keys", [{}, ONGOING_KEYS])
def test_policy_survives_a_restart(tmp_path, keys):
    mission = Mission.parse(MACHINE | keys)
    policy_file = replace_rules(mission, [{"action": "repair", "state": "true", "unless": ["prev.broken == 'true'"]}])
    with closing(open_store(str(tmp_path / "runs.db"))) as store:
        run = LocalAgent(store).start_run(mission, FOLLOWING, policy_file=policy_file)
    with closing(open_store(str(tmp_path / "runs.db"))) as store:
        decision = LocalAgent(store).observe(run.id, Report(step=1, observed={"broken": "false"}, done={}))
    assert (decision.act, decision.policy_source) == (REPAIR, "saved")


def test_replay_reads_a_policy_from_a_path(any_agent, machine, tmp_path):
    path = tmp_path / "policy.json.gz"
    any_agent.solve(machine.mission, SOLVING).save(path)
    result = replay(any_agent, machine.mission, [("", BREAKDOWN)], FOLLOWING, policy_file=path)
    assert [decision.policy_source for decision in result.decisions] == ["saved", "saved"]


def test_run_with_a_policy_can_be_explained(agent, solved):
    run = start_run(agent, solved)
    assert agent.explain_run(run.id, Settings(evaluations=50)).step == 1


def test_open_loop_feedback_rejects_a_policy_file(agent, machine):
    with pytest.raises(InvalidInput, match="policy_file: needs the policy replan"):
        start_run(agent, machine, Settings(policy="open-loop-feedback"))


def test_simulation_without_replanning_rejects_a_policy_file(agent, machine):
    with pytest.raises(InvalidInput, match="policy_file: needs the policy replan"):
        simulate(agent, machine.mission, policy="fixed", policy_file=machine.policy_file)


def test_explanation_of_a_policy_graph_has_the_other_actions(agent):
    mission = parse_mission(SENSING.replace("COST", "0.1"))
    solution = agent.solve(mission, SOLVING)
    assert solution.method == "belief-tree"
    run = agent.start_run(mission, Settings(evaluations=2000), policy_file=solution.policy_file)
    candidates = agent.explain_run(run.id).candidates
    assert [(candidate.act, candidate.value) for candidate in candidates] == [
        ({"look": "true"}, pytest.approx(0.9 - 0.1)),
        ({}, pytest.approx(0.5)),
    ]
