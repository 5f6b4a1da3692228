"""The change-point test on synthetic decisions."""

from pytest import approx

from stratagem.agent.advisor.choice_set_parsing import parse_choice_sets
from stratagem.agent.advisor.choice_sets import concatenate_choice_sets
from stratagem.agent.advisor.training.drift import detect_drift
from tests.support.synthetic_choice_data import build_rules, generate_decision_table


def detect_drift_in_tables(tables):
    history = concatenate_choice_sets([parse_choice_sets(table, has_choices=True) for table in tables])
    return detect_drift(history, build_rules())


def test_constant_preferences_show_no_drift():
    assert [detect_drift_in_tables([generate_decision_table(seed, 400)]) for seed in range(10)] == [None] * 10


def test_latest_change_point_is_located():
    coefficients_by_period = [(2, -1), (0, -1), (0, 2)]
    drift = detect_drift_in_tables(
        generate_decision_table(period, 200, coefficients=coefficients, first_case=200 * period)
        for period, coefficients in enumerate(coefficients_by_period)
    )
    assert drift.after == approx(400, abs=12)
    assert max(drift.shifts, key=drift.shifts.get) == "cost"
