"""Compute budgets and cancellation tokens."""

import math
from threading import Event

import pytest

from stratagem.agent import Cancelled
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import CancellationToken, convert_to_token, raise_if_cancelled


def test_budget_without_limits_lasts_one_second():
    budget = ComputeBudget()
    assert (budget.is_timed, budget.seconds, budget.max_evaluations) == (True, 1, math.inf)


def test_evaluation_limit_alone_ignores_the_clock():
    assert ComputeBudget(max_evaluations=10).get_remaining_seconds() == math.inf


def test_budget_is_exhausted_at_its_evaluation_limit():
    budget = ComputeBudget(max_evaluations=10)
    budget.record_evaluations(9)
    assert not budget.is_exhausted
    budget.record_evaluations(1)
    assert budget.is_exhausted


def test_infeasible_attempts_exhaust_an_untimed_budget():
    budget = ComputeBudget(max_evaluations=10)
    budget.record_attempts(80)
    assert budget.is_exhausted


def test_sub_budget_gets_a_fraction_of_the_remainder():
    budget = ComputeBudget(max_evaluations=100)
    budget.record_evaluations(20)
    assert budget.create_sub_budget(0.25).max_evaluations == 20


def test_sub_budget_charges_all_its_ancestors():
    budget = ComputeBudget(max_evaluations=100)
    budget.create_sub_budget(0.5).create_sub_budget(0.5).record_evaluations(7)
    assert budget.evaluation_count == 7


def test_stage_budget_counts_separately():
    budget = ComputeBudget(max_evaluations=100)
    budget.create_stage_budget(math.inf, 50).record_evaluations(7)
    assert budget.evaluation_count == 0


def test_stop_event_stops_only_its_stage():
    budget = ComputeBudget(seconds=1000)
    stop_event = Event()
    sub_budget = budget.create_stage_budget(1000, math.inf, stop_event).create_sub_budget(0.5)
    stop_event.set()
    assert (sub_budget.is_stopped, budget.is_stopped) == (True, False)


def test_reserved_time_is_withheld():
    budget = ComputeBudget(seconds=1000)
    budget.reserve_seconds(1000)
    assert budget.is_past_time_fraction(1)


def test_deadline_shortens_seconds_but_not_nominal_seconds():
    budget = ComputeBudget(seconds=1000, token=CancellationToken(timeout_seconds=10))
    assert budget.seconds <= 7
    assert budget.nominal_seconds == 1000


def test_callers_event_stops_every_sub_budget():
    cancel = Event()
    sub_budget = ComputeBudget(max_evaluations=10, token=convert_to_token(cancel)).create_sub_budget(0.5)
    cancel.set()
    assert sub_budget.is_exhausted


def test_stop_request_does_not_interrupt_work():
    token = CancellationToken()
    token.request_stop()
    assert token.run(raise_if_cancelled) is None


def test_cancellation_interrupts_work():
    token = CancellationToken()
    token.cancel()
    with pytest.raises(Cancelled):
        token.run(raise_if_cancelled)
