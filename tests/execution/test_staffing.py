"""Runs assign a roster's people to actions, and the operator's selections train the advisor."""

import random
from itertools import product

import pytest
from pytest import approx

from stratagem.agent import InvalidInput, LocalAgent, Mission, NotFound, Settings, parse_mission
from stratagem.agent.storage import MemoryStore
from stratagem.simulations import example
from stratagem.simulations.episodes import create_episode_world
from tests.support.runs import RunDriver
from tests.support.synthetic_choice_data import build_rules

JOBS = ["x", "y", "z"]
STEPS = [1, 2, 3]
YARD_MISSION = """
horizon: 3
roster:
  ana: {jobs: [mechanic, driver], grade: 5}
  bo: {jobs: mechanic, away: 2, grade: 4}
  cy: {jobs: mechanic, grade: 2}
jobs: {mechanic: {min_grade: 3}}
actions:
  repair: {staff: {mechanic: 1}, duration: 2, at: 1}
  haul: {staff: {driver: 1}, at: 2}
goals: [{node: finished.repair, at: 2, weight: 2}, {node: haul, at: 2}]
objective: sum
"""


def generate_staffed_mission(seed):
    """Return a random mission whose value is the total weight of the actions that finish."""
    rng = random.Random(seed)
    roster = {
        f"p{index}": {"jobs": rng.sample(JOBS, rng.randint(1, 2)), "away": rng.sample(STEPS, rng.randint(0, 1))}
        for index in range(4)
    }
    actions = {
        f"a{index}": {
            "staff": {job: rng.choice([1, 1, 2]) for job in rng.sample(JOBS, rng.randint(1, 2))},
            "duration": rng.choice([1, 1, 2]),
            "max_times": 1,
        }
        for index in range(4)
    }
    goals = [
        {"node": f"finished.{name}" if action["duration"] > 1 else name, "by": 3, "weight": rng.randint(1, 9)}
        for name, action in actions.items()
    ]
    jobs = {job: {} for job in JOBS}
    return {"horizon": 3, "roster": roster, "jobs": jobs, "actions": actions, "goals": goals, "objective": "sum"}


def list_positions(action):
    """Return the job of each person that an action needs."""
    return [job for job, count in action["staff"].items() for _ in range(count)]


def can_fill_positions(positions, people, roster):
    """Return whether distinct `people` can fill all `positions`, by backtracking."""
    if not positions:
        return True
    qualified_people = [name for name in people if positions[0] in roster[name]["jobs"]]
    return any(can_fill_positions(positions[1:], people - {name}, roster) for name in qualified_people)


def is_staffable(mission, start_by_action):
    """Return whether every step can be staffed. A start of 0 means that the action is not taken."""
    roster = mission["roster"]
    for step in STEPS:
        positions = []
        for name, start in start_by_action.items():
            if start and start <= step < start + mission["actions"][name]["duration"]:
                positions += list_positions(mission["actions"][name])
        present_people = {name for name, person in roster.items() if step not in person["away"]}
        if not can_fill_positions(positions, present_people, roster):
            return False
    return True


def compute_optimal_value(mission):
    """Return the best value among all staffable plans, by enumeration."""
    actions = mission["actions"]
    values = []
    for starts in product([0, *STEPS], repeat=len(actions)):
        if is_staffable(mission, dict(zip(actions, starts, strict=True))):
            triples = zip(mission["goals"], actions.values(), starts, strict=True)
            values.append(sum(goal["weight"] for goal, action, start in triples if 0 < start <= 4 - action["duration"]))
    return max(values)


def assert_staff_is_valid(mission, decision):
    roster = mission["roster"]
    assigned_people = [name for people in decision.staff.values() for name in people]
    assert decision.staff.keys() == decision.act.keys() | decision.under_way.keys()
    assert len(assigned_people) == len(set(assigned_people))
    assert not any(decision.step in roster[name]["away"] for name in assigned_people)
    for action, people in decision.staff.items():
        positions = list_positions(mission["actions"][action])
        assert len(people) == len(positions)
        assert can_fill_positions(positions, set(people), roster)
        assert set(people) <= {candidate.person for candidate in decision.candidates[action]}


@pytest.fixture
def advisor_name(request):
    """A name of this test's own, since the agents are shared."""
    return request.node.name


@pytest.fixture
def yard_mission(advisor_name):
    """A mission whose name selects this test's advisor."""
    return parse_mission(YARD_MISSION).model_copy(update={"name": advisor_name})


@pytest.fixture
def restricted_run(any_agent, advisor_name):
    """A run whose advisor excludes cy as a mechanic."""
    any_agent.advisors.create(advisor_name, build_rules(hard=[{"person": "grade", "at_least": "job.min_grade"}]))
    return RunDriver(any_agent, YARD_MISSION, advisor=advisor_name)


@pytest.mark.parametrize("seed", range(40))
def test_run_executes_the_best_staffable_plan(agent, seed):
    mission = generate_staffed_mission(seed)
    optimal_value = compute_optimal_value(mission)
    run = RunDriver(agent, Mission.parse(mission))
    decision = run.first_decision
    assert decision.plan.value.mean == approx(optimal_value)
    while decision.step:
        assert_staff_is_valid(mission, decision)
        decision = run.send_report(decision.step, done=decision.act)
    assert (decision.plan.value.mean, decision.violated) == (approx(optimal_value), [])


def test_durative_action_gets_a_person_who_can_stay(any_agent, yard_mission):
    decision = RunDriver(any_agent, yard_mission).first_decision
    assert decision.staff == {"repair": ["cy"]}
    assert [candidate.probability for candidate in decision.candidates["repair"]] == approx([1 / 3] * 3)


def test_only_driver_is_reassigned_when_a_driver_is_needed(any_agent, yard_mission):
    decision = RunDriver(any_agent, yard_mission).send_report(1, done={"repair": True}, staff={"repair": ["ana"]})
    assert (decision.staff, decision.violated) == ({"haul": ["ana"], "repair": ["cy"]}, [])


@pytest.mark.parametrize("person", ["bo", "cy"])
def test_reported_staff_persists_across_restarts(person):
    store = MemoryStore()
    run = RunDriver(LocalAgent(store), YARD_MISSION.replace("away: 2, ", ""))
    run.agent = LocalAgent(store)
    run.send_report(1, doing={"repair": True}, staff={"repair": [person]})
    run.agent = LocalAgent(store)
    assert run.send_report(1, done={}).staff == {"haul": ["ana"], "repair": [person]}


def test_hard_constraints_restrict_the_plan(restricted_run):
    decision = restricted_run.first_decision
    assert {candidate.person for candidate in decision.candidates["repair"]} == {"ana", "bo"}
    assert decision.plan.value.mean == 2


def test_restricted_run_can_be_joined_with_its_original_mission(restricted_run, advisor_name):
    run = restricted_run.agent.start_run(parse_mission(YARD_MISSION), Settings(advisor=advisor_name), restricted_run.id)
    assert run.id == restricted_run.id


def test_amendment_can_add_a_job_only_for_an_eligible_person(restricted_run):
    with pytest.raises(InvalidInput, match=r"excludes cy as mechanic, because person.grade \(2\)"):
        restricted_run.send_amendment(set={"roster.cy.jobs": ["mechanic"]})
    decision = restricted_run.send_amendment(set={"roster.cy.jobs": ["mechanic"], "roster.cy.grade": 3})
    assert decision.plan.value.mean == 3


def test_unknown_advisor_is_rejected(any_agent):
    with pytest.raises(NotFound, match="no advisor 'strcit'"):
        RunDriver(any_agent, YARD_MISSION, advisor="strcit")


def test_new_absence_does_not_apply_to_completed_steps(agent, yard_mission):
    run = RunDriver(agent, yard_mission)
    run.send_report(1, done={"repair": True})
    decision = run.send_amendment(set={"roster.bo.away": "1..3", "roster.cy.away": "1..3"})
    assert (decision.act, decision.staff, decision.violated) == ({}, {"repair": ["ana"]}, [])


def test_repeated_report_records_one_selection(any_agent, yard_mission, advisor_name):
    run = RunDriver(any_agent, yard_mission)
    for _ in range(2):
        run.send_report(1, done={"repair": True}, staff={"repair": ["bo"]}, request_id="same")
    assert any_agent.advisors.list_models(advisor_name).decisions == 1


def test_what_if_report_records_no_selection(agent, yard_mission, advisor_name):
    RunDriver(agent, yard_mission).send_report(1, done={"repair": True}, staff={"repair": ["ana"]}, what_if=True)
    with pytest.raises(NotFound):
        agent.advisors.list_models(advisor_name)


def test_later_report_replaces_a_selection(agent, yard_mission, advisor_name):
    run = RunDriver(agent, yard_mission)
    run.send_report(1, done={"repair": True}, staff={"repair": ["bo"]})
    first_digests = dict(agent.advisors.get_repository(advisor_name).choice_digests)
    run.send_report(1, staff={"repair": ["cy"]})
    second_digests = agent.advisors.get_repository(advisor_name).choice_digests
    assert len(first_digests) == 1
    assert first_digests.keys() == second_digests.keys()
    assert first_digests != second_digests


def test_absent_and_unqualified_staff_are_violations(agent, yard_mission):
    run = RunDriver(agent, yard_mission)
    run.send_report(1, done={"repair": True}, staff={"repair": ["cy"]})
    decision = run.send_report(2, done={"haul": True}, staff={"haul": ["cy"], "repair": ["bo"]})
    assert decision.violated == ["roster.bo", "roster.cy"]


@pytest.mark.parametrize(
    ("staff", "pattern"),
    [
        ({"repair": ["anna"]}, "did you mean 'ana'"),
        ({"haul": ["ana"]}, "not active at step 1"),
        ({"repiar": []}, "'repair'"),
    ],
)
def test_invalid_staff_is_rejected(agent, staff, pattern):
    run = RunDriver(agent, YARD_MISSION)
    with pytest.raises(InvalidInput, match=pattern):
        run.send_report(1, done={"repair": True}, staff=staff)


@pytest.mark.parametrize(
    ("correct_text", "misspelled_text", "pattern"),
    [("away:", "awya:", "did you mean 'away'"), ("{driver: 1}", "{drivr: 1}", "no job 'drivr'; did you mean 'driver'")],
)
def test_typo_in_a_roster_gets_a_suggestion(correct_text, misspelled_text, pattern):
    with pytest.raises(InvalidInput, match=pattern):
        parse_mission(YARD_MISSION.replace(correct_text, misspelled_text))


@pytest.mark.slow
def test_advisor_learns_a_simulated_operators_preference():
    agent = LocalAgent()
    mission = example("depot")
    agent.advisors.create("depot", build_rules("logistic", retrain_after=0))

    def select_staff(decision):
        """Give the first haul to the most junior driver, and report no other staff."""
        haul = next((action for action in decision.act if action.startswith("haul")), None)
        if haul is None:
            return {}
        drivers = [candidate.person for candidate in decision.candidates[haul]]
        return {haul: [min(drivers, key=lambda name: mission.roster[name].features["years"])]}

    for episode in range(3):
        world = create_episode_world(mission, 0, episode)
        run = RunDriver(agent, mission, evaluations=300)
        decision = run.first_decision
        while not world.is_terminated:
            report = world.advance(decision.act).model_copy(update={"staff": select_staff(decision)})
            decision = agent.observe(run.id, report)
        agent.delete_run(run.id)
    assert agent.advisors.list_models("depot").decisions == 30
    assert agent.advisors.retrain("depot").promoted

    candidates_by_action = RunDriver(agent, mission, evaluations=300).first_decision.candidates
    best_candidate = next(ranking[0] for action, ranking in candidates_by_action.items() if action.startswith("haul"))
    assert best_candidate.person == "eli"
    assert best_candidate.probability > 0.7
