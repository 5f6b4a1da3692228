"""The life cycle of a run: ids, idempotency, concurrency, streams, memoization and takeover."""

import gc
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from pytest import approx

from stratagem.agent import (
    AlreadyExists,
    Amendment,
    InvalidInput,
    LocalAgent,
    NotFound,
    Refusal,
    Report,
    Settings,
)
from stratagem.agent.execution.planners.closed_loop import ClosedLoopPlanner
from stratagem.agent.storage import MemoryStore
from tests.support.runs import (
    HARVEST_EVALUATIONS,
    HARVEST_MISSION,
    REAP_AND_PICK,
    RunDriver,
    dump_without_timings,
    start_harvest_run,
    start_run_with_planner,
)

STORED_EVENTS = [
    Report(step=1, done={}),
    Amendment(set={"budget": 4}),
    Report(step=2, done={}),
    Report(step=3, done={}),
    Report(step=4, done={}),
]
UNSTORED_EVENTS = [Report(step=9), Report(step=2, what_if=True)]


class WatchedRun(NamedTuple):
    """A completed run, with the responses to its events and the updates that a concurrent watcher received."""

    run: RunDriver
    responses: list
    updates: list


class GarbageCollectionProbe:
    """A planner that records whether the cyclic garbage collector is enabled at each call."""

    def __init__(self):
        self.enabled_flags = []

    def select_action(self, planner_input, budget, warm_start):
        self.enabled_flags.append(gc.isenabled())
        return ClosedLoopPlanner().select_action(planner_input, budget, warm_start)


@pytest.fixture
def run_id(request):
    return f"night shift; {request.node.name}"


@pytest.fixture(scope="module", params=["agent", "client"])
def watched_run(request):
    agent = request.getfixturevalue(request.param)
    run = start_harvest_run(agent)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(lambda: list(agent.watch_run(run.id)))
        responses = list(agent.drive_run(run.id, STORED_EVENTS[:2] + UNSTORED_EVENTS + STORED_EVENTS[2:]))
        return WatchedRun(run, responses, future.result(timeout=20))


def test_start_with_an_existing_id_joins_the_run(any_agent, seaport, run_id):
    any_agent.start_run(seaport, run_id=run_id)
    any_agent.observe(run_id, Report(step=1, done={}))
    assert any_agent.start_run(seaport, run_id=run_id).decision.step == 2


def test_id_of_another_missions_run_is_rejected(any_agent, seaport, run_id):
    any_agent.start_run(seaport, run_id=run_id)
    with pytest.raises(AlreadyExists):
        any_agent.start_run(HARVEST_MISSION, run_id=run_id)


def test_run_exists_until_it_is_deleted(any_agent, seaport, run_id):
    any_agent.start_run(seaport, run_id=run_id)
    assert run_id in any_agent.list_runs()
    any_agent.delete_run(run_id)
    assert run_id not in any_agent.list_runs()
    with pytest.raises(NotFound):
        any_agent.observe(run_id, Report(step=1))


def test_what_if_report_is_not_stored(any_agent, seaport):
    run = RunDriver(any_agent, seaport)
    assert run.send_report(1, done={}, what_if=True).step == 2
    assert run.get_run().sequence == 2


def test_what_if_amendment_is_not_stored(any_agent):
    run = start_harvest_run(any_agent)
    assert run.send_amendment(set={"budget": 0}, what_if=True).plan.cost == 0
    assert (run.get_run().sequence, run.get_run().decision) == (2, run.first_decision)


def test_repeated_report_gets_its_original_decision(any_agent, seaport):
    run = RunDriver(any_agent, seaport)
    decision = run.send_report(1, done={}, request_id="first")
    run.send_report(2, done={})
    assert run.send_report(1, done={}, request_id="first") == decision
    assert run.get_run().sequence == 6


def test_repeated_amendment_is_applied_once(any_agent):
    run = start_harvest_run(any_agent)
    decision = run.send_amendment(set={"budget": 3}, request_id="reduce")
    assert run.send_amendment(set={"budget": 3}, request_id="reduce") == decision
    assert run.get_run().sequence == 4


def test_request_id_cannot_be_reused_for_another_report(any_agent, seaport):
    run = RunDriver(any_agent, seaport)
    run.send_report(1, done={}, request_id="first")
    with pytest.raises(InvalidInput, match="request_id: 'first' was already used"):
        run.send_report(2, done={}, request_id="first")
    assert run.get_run().sequence == 4


def test_concurrent_reports_are_all_stored(any_agent):
    events = {f"post_{index}": {"p": 0.5} for index in range(16)}
    run = RunDriver(any_agent, {"events": events, "goals": [{"node": name} for name in events]})
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda name: run.send_report(1, observed={name: True}), events))
    stored_run = run.get_run()
    assert (stored_run.sequence, stored_run.decision.plan.value.mean) == (34, 1)


def test_stream_continues_after_a_rejected_report(any_agent, seaport):
    reports = [Report(step=1, done={}), Report(step=1, done={}), Report(step=2, done={})]
    first_decision, refusal, last_decision = any_agent.drive_run(any_agent.start_run(seaport).id, reports)
    assert isinstance(refusal, Refusal)
    assert (first_decision.step, refusal.code, last_decision.step) == (2, "OUT_OF_TURN", 3)


def test_watcher_receives_each_stored_decision(watched_run):
    run, responses, updates = watched_run
    assert isinstance(responses[2], Refusal)
    assert [update.sequence for update in updates] == [2, 4, 6, 8, 10, 12]
    assert [update.decision for update in updates] == [run.first_decision, *responses[:2], *responses[4:]]


def test_watcher_receives_the_event_of_each_decision(watched_run):
    first_update, *later_updates = watched_run.updates
    events = [update.report or update.amendment for update in later_updates]
    assert first_update.report is None
    assert [event.model_copy(update={"request_id": None}) for event in events] == STORED_EVENTS


@pytest.mark.parametrize(("after", "skipped_count"), [(8, 4), (12, 6)])
def test_watcher_resumes_after_a_sequence_number(watched_run, after, skipped_count):
    run, _, updates = watched_run
    assert list(run.agent.watch_run(run.id, after=after)) == updates[skipped_count:]


def test_watcher_rejects_an_unreached_sequence_number(watched_run):
    with pytest.raises(InvalidInput):
        list(watched_run.run.agent.watch_run(watched_run.run.id, after=10**30))


def test_watcher_rejects_an_unknown_run(any_agent):
    with pytest.raises(NotFound):
        list(any_agent.watch_run("missing"))


def test_watcher_ends_when_the_run_is_deleted(any_agent):
    run = start_harvest_run(any_agent)
    updates = any_agent.watch_run(run.id)
    assert next(updates).sequence == 2
    any_agent.delete_run(run.id)
    assert list(updates) == []


def test_watcher_ignores_a_new_run_with_the_same_id(agent, seaport, run_id):
    agent.start_run(seaport, run_id=run_id)
    batches = agent.poll_run(run_id, 0)
    assert len(next(batches)) == 1
    agent.delete_run(run_id)
    agent.start_run(seaport, run_id=run_id)
    assert next(batches, None) is None


def test_memoized_decision_equals_a_computed_one(seaport):
    def compute_decisions(agent, seed, observed):
        run = RunDriver(agent, seaport, seed=seed)
        decision = run.send_report(1, observed=observed, done={})
        dumps = [dump_without_timings(run.first_decision), dump_without_timings(decision)]
        decision.act.clear()  # A caller's change to its copy must not reach the memo.
        return dumps

    reused_agent = LocalAgent()
    cases = [(1, {"boats": True}), (1, {"boats": False}), (2, {"boats": True}), (1, {})]
    for seed, observed in cases * 2:
        assert compute_decisions(reused_agent, seed, observed) == compute_decisions(LocalAgent(), seed, observed)


def test_another_agent_takes_over_an_amended_run():
    store = MemoryStore()
    run = start_harvest_run(LocalAgent(store))
    run.send_amendment(set={"horizon": 5}, forecast={"rain": {"3": 1}}, pin={"step": 5, "act": {"pick": True}})
    run.send_report(1, likelihoods={"rain": {"true": 3, "false": 1}}, done=REAP_AND_PICK)
    expected = run.send_report(2, doing={"pick": True})
    run.agent = LocalAgent(store)
    decision = run.send_report(2, what_if=True)
    assert decision.plan.steps == expected.plan.steps
    assert decision.plan.steps[4] == {"pick": "true"}
    assert decision.parameters["rain"].mean == approx(expected.parameters["rain"].mean, abs=0.003)
    assert run.agent.start_run(HARVEST_MISSION, Settings(evaluations=HARVEST_EVALUATIONS), run.id).sequence == 8


def test_planner_runs_with_garbage_collection_enabled():
    planner = GarbageCollectionProbe()
    start_run_with_planner(planner, HARVEST_MISSION, evaluations=100)
    assert planner.enabled_flags == [True]


def test_open_loop_policy_does_not_call_the_given_planner():
    planner = GarbageCollectionProbe()
    start_run_with_planner(planner, HARVEST_MISSION, evaluations=100, policy="open-loop-feedback")
    assert planner.enabled_flags == []
