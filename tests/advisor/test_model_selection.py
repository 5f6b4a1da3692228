"""Training: feature inference, grouped cross-validation, batches, the selection of a model, and invalid decisions."""

import json
from zlib import crc32

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import InvalidInput, TooFewDecisions
from stratagem.agent.advisor import Table, load_table, train
from stratagem.agent.advisor.choice_set_parsing import parse_choice_sets
from stratagem.agent.advisor.models import training_data
from tests.support.synthetic_choice_data import build_rules, generate_choice_data, generate_decision_table

VALID_COLUMNS, _ = generate_choice_data(0, 60)
ROW_COUNT = len(VALID_COLUMNS["case"])


@pytest.mark.slow
def test_auto_selects_linear_model_for_additive_utility():
    assert train(generate_decision_table(4, 400)).summary.model in ("logistic", "logit")


@pytest.mark.slow
def test_auto_selects_trees_for_an_interaction():
    columns, _ = generate_choice_data(4, 400)
    utilities = np.multiply(columns["skill"], columns["cost"]).reshape(-1, 4)
    columns["chosen"] = (utilities == utilities.max(axis=1, keepdims=True)).ravel().astype(int)
    assert train(Table.parse(columns)).summary.model in ("trees", "blend")


def test_first_trial_is_uniform_baseline():
    baseline = train(Table.parse(VALID_COLUMNS), build_rules()).summary.trials[0]
    assert baseline.model == "guess"
    assert (baseline.log_loss, baseline.top1) == approx((np.log(4), 0.25))


def test_cross_validation_does_not_split_a_person():
    # Each of 30 people always chooses the same of two candidates, and a feature identifies the person.
    rng = np.random.default_rng(0)
    persons = np.arange(30).repeat(20 * 2)
    preferred_candidates = rng.integers(0, 2, 30)
    columns = {
        "case": np.arange(1200) // 2,
        "person": persons,
        "candidate": ["a", "b"] * 600,
        "chosen": (np.tile([0, 1], 600) == preferred_candidates[persons]).astype(int),
        "badge": [f"b{person}" for person in persons],
    }
    assert train(Table.parse(columns), build_rules("logit")).summary.trials[-1].log_loss > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["logit", "trees", "mlp"])
def test_training_in_batches_loses_no_accuracy(kind, monkeypatch):
    test_set = parse_choice_sets(generate_decision_table(1, 1000), has_choices=True)
    # Column subsampling gives the trees' log loss a standard deviation of about 0.01 between seeds.
    seeds = range(8) if kind == "trees" else [0]

    def compute_mean_log_loss(decisions):
        options = build_rules(kind).training
        seeded_rules = [build_rules(training=options.model_copy(update={"seed": seed})) for seed in seeds]
        return np.mean([train(decisions, rules).compute_metrics(test_set).log_loss for rules in seeded_rules])

    single_batch_loss = compute_mean_log_loss(generate_decision_table(0, 500))
    monkeypatch.setattr(training_data, "MAX_BATCH_ROW_COUNT", 1500)
    assert compute_mean_log_loss(generate_decision_table(0, 1100)) < single_batch_loss + 0.01


def test_missing_value_indicator_is_a_feature():
    columns, _ = generate_choice_data(5)
    pairs = zip(columns["chosen"], columns["noise"], strict=True)
    columns["noise"] = [None if chosen else noise for chosen, noise in pairs]
    assert train(Table.parse(columns), build_rules()).summary.trials[-1].top1 > 0.95


def test_time_is_a_feature_if_it_varies_within_a_case():
    decisions = Table.parse(VALID_COLUMNS | {"time": VALID_COLUMNS["cost"]})
    assert train(decisions, build_rules(exclude=["cost"])).summary.ignored == ["cost"]


def test_timestamp_and_detailer_are_not_features():
    decisions = Table.parse(VALID_COLUMNS | {"time": VALID_COLUMNS["case"], "detailer": VALID_COLUMNS["person"]})
    assert train(decisions, build_rules()).summary.ignored == ["detailer", "time"]


@pytest.mark.parametrize(
    ("changed_columns", "message"),
    [
        ({name: values[:40] for name, values in VALID_COLUMNS.items()}, "too few decisions: .* got 10 about 5 people"),
        ({"person": ["ana"] * ROW_COUNT}, "got 60 about 1 people"),
        ({"chosen": [0] * ROW_COUNT}, "5 cases with a choice .* got 0 and 240"),
    ],
)
def test_too_few_decisions_are_rejected(changed_columns, message):
    with pytest.raises(TooFewDecisions, match=message):
        train(Table.parse(VALID_COLUMNS | changed_columns), build_rules())


@pytest.mark.parametrize(
    ("changed_columns", "message"),
    [
        ({"chosen": [2] * ROW_COUNT}, "case 0, candidate job0, chosen: expected 1 or 0, got '2'"),
        ({"candidate": ["a"] * ROW_COUNT}, "case 0 has the candidate a twice"),
        ({"person": VALID_COLUMNS["skill"]}, "case 0 has two persons"),
        ({"cost": ["high", *VALID_COLUMNS["cost"][1:]]}, "job0, cost: 'high' is not a number"),
        ({"case": [None, *VALID_COLUMNS["case"][1:]]}, "row 1 has no case"),
    ],
)
def test_invalid_decisions_are_rejected(changed_columns, message):
    with pytest.raises(InvalidInput, match=message):
        train(Table.parse(VALID_COLUMNS | changed_columns), build_rules())


def test_misspelled_key_column_gets_a_suggestion():
    columns = {name.replace("chosen", "chose"): values for name, values in VALID_COLUMNS.items()}
    with pytest.raises(InvalidInput, match="'chosen' is missing; did you mean 'chose'"):
        train(Table.parse(columns), build_rules())


@pytest.mark.slow
def test_auto_matches_peers_on_real_choices(shared):
    decisions = parse_choice_sets(load_table(shared / "choices" / "risky.csv"), has_choices=True)
    is_test = np.array([crc32(person.encode()) % 5 == 0 for person in decisions.persons])
    scorer = train(decisions.select_cases(np.flatnonzero(~is_test)).to_table())
    log_loss = scorer.compute_metrics(decisions.select_cases(np.flatnonzero(is_test))).log_loss
    peer_results = json.loads((shared / "choices" / "peers.json").read_text())["risky"]
    assert log_loss < min(result["logloss"] for result in peer_results.values()) + 0.01
