"""Synthetic decisions from a conditional logit model, so that the true choice probabilities are known."""

from functools import cache

import numpy as np

from stratagem.agent.advisor import Offers, Rules, Table, train

_OUTSIDE_OPTION_UTILITY = 2


def generate_choice_data(
    seed,
    case_count=300,
    candidate_count=4,
    allows_none=False,
    allows_multiple=False,
    coefficients=(2, -1),
    first_case=0,
):
    """Sample decisions. Each person has two consecutive cases.

    Args:
        seed: The random seed.
        case_count: The number of cases.
        candidate_count: The number of candidates in each case.
        allows_none: Whether "none of these" competes with the candidates.
        allows_multiple: Whether each candidate is chosen independently.
        coefficients: The weights of `skill` and `cost` in the utility. A red `colour` adds 1, and `noise` nothing.
        first_case: The id of the first case.

    Returns:
        The columns of a decision table as lists, and the true probability that each row is chosen.
    """
    rng = np.random.default_rng(seed)
    shape = (case_count, candidate_count)
    skill, cost, noise = rng.normal(size=(3, *shape)).round(3)
    colour = rng.choice(["red", "green", "blue"], shape)
    skill_weight, cost_weight = coefficients
    utilities = skill_weight * skill + cost_weight * cost + (colour == "red")
    if allows_none:
        utilities -= _OUTSIDE_OPTION_UTILITY
    odds = np.exp(utilities)
    uniform_samples = rng.random((case_count, 1))
    if allows_multiple:
        probabilities = odds / (1 + odds)
        chosen = rng.random(shape) < probabilities
    else:
        outside_odds = 1 if allows_none else 0
        probabilities = odds / (odds.sum(axis=1, keepdims=True) + outside_odds)
        cumulative = probabilities.cumsum(axis=1)
        chosen = (cumulative - probabilities <= uniform_samples) & (uniform_samples < cumulative)
    case_ids = np.arange(first_case, first_case + case_count).repeat(candidate_count)
    columns = {
        "case": case_ids,
        "person": case_ids // 2,
        "candidate": np.tile([f"job{index}" for index in range(candidate_count)], case_count),
        "chosen": chosen.astype(int),
        "skill": skill,
        "cost": cost,
        "noise": noise,
        "colour": colour,
    }
    return {name: values.ravel().tolist() for name, values in columns.items()}, probabilities.ravel()


def generate_decision_table(*arguments, **options):
    """Return the decisions of `generate_choice_data` as a `Table`."""
    columns, _ = generate_choice_data(*arguments, **options)
    return Table.parse(columns)


def build_offers(columns):
    """Return explicit cases from columns or rows."""
    return Offers(cases=Table.parse(columns))


def build_rules(model="logit", **fields):
    """Return rules with the given fields, for one kind of model and with a small MLP grid."""
    training = {"model": model, "hidden": [2, 6], "shares": [0.6, 0.8], "restarts": 1}
    return Rules.parse({"training": training} | fields)


@cache
def train_cached_model(kind, **choice_mode):
    """Return a model of 500 synthetic decisions, which is trained once in each test process."""
    return train(generate_decision_table(0, 500, **choice_mode), build_rules(kind))


def get_row_probabilities(rankings, columns):
    """Return the probabilities of `rankings` in the row order of `columns`."""
    probability_by_pair = {
        (ranking.case, candidate): probability
        for ranking in rankings
        for candidate, probability in zip(ranking.candidates, ranking.probabilities, strict=True)
    }
    pairs = zip(map(str, columns["case"]), columns["candidate"], strict=True)
    return np.array([probability_by_pair[pair] for pair in pairs])


def format_csv(columns, separator=","):
    """Return `columns` as the text of a CSV file, without quoting."""
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)
