"""Missions whose evidence is too wide for variable elimination, each with an exact posterior from its structure."""

import math
import random
from collections import defaultdict
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

COUNT_STATES = ["none", "one", "two", "three", "more"]
MAX_COUNT = len(COUNT_STATES) - 1  # Larger counts are capped at this one.
DEFECT_PROBABILITY = 0.2


class WideCase(NamedTuple):
    """A one-step mission with evidence.

    Attributes:
        mission: The mission as a mapping, without the evidence. Its goal is that the node `target` is true.
        observed: The evidence.
        target: The name of a hidden event.
        expected: The posterior probability that `target` is true, or None if it was not computed.
    """

    mission: dict
    observed: dict
    target: str
    expected: float | None


def _build_case(event_probabilities, effects, observed, target, expected):
    events = {name: {"p": probability, "seen": "never"} for name, probability in event_probabilities.items()}
    mission = {"events": events, "effects": effects, "goals": [{"node": target, "at": 1}]}
    return WideCase(mission, observed, target, expected)


def _compute_table_probability(row_counts, column_counts, first_entry):
    """Return the probability of the capped counts with entry (0, 0) equal to `first_entry`, by dynamic programming.

    Columns with equal remaining counts are exchangeable, so a state is the sorted tuple of (remainder, is_capped).
    """
    weights = {tuple((count, count == MAX_COUNT) for count in column_counts): 1.0}
    for row, row_count in enumerate(row_counts):
        remaining_row_count = len(row_counts) - row - 1
        first_entries = (first_entry,) if row == 0 else (0, 1)
        next_weights = defaultdict(float)
        for columns, weight in weights.items():
            for successor, probability in _iterate_rows(columns, row_count, remaining_row_count, first_entries):
                next_weights[successor] += weight * probability
        weights = next_weights
    return sum(weights.values())


def _iterate_rows(columns, row_count, remaining_row_count, first_entries):
    """Yield each state after a row with `row_count` defects that can still be completed, with its probability."""
    weights = {((), 0): 1.0}  # By the state of the columns so far, and the row's capped total.
    for column, (remainder, is_capped) in enumerate(columns):
        next_weights = defaultdict(float)
        for ((prefix, total), weight), entry in product(weights.items(), first_entries if column == 0 else (0, 1)):
            fits_column = (entry <= remainder or is_capped) and remainder - entry <= remaining_row_count
            fits_row = total + entry <= row_count or row_count == MAX_COUNT
            if fits_column and fits_row:
                state = tuple(sorted((*prefix, (max(remainder - entry, 0), is_capped))))
                probability = DEFECT_PROBABILITY if entry else 1 - DEFECT_PROBABILITY
                next_weights[state, min(total + entry, MAX_COUNT)] += weight * probability
        weights = next_weights
    for (state, total), weight in weights.items():
        if total == row_count:
            yield state, weight


def build_count_case(row_counts, column_counts, has_oracle=True):
    """Build a square of independent defects, of which only the count in each row and column is observed."""
    size = len(row_counts)
    names = [[f"f_{row}_{column}" for column in range(size)] for row in range(size)]
    members = {f"row_{row}": names[row] for row in range(size)}
    members |= {f"col_{column}": [row_names[column] for row_names in names] for column in range(size)}
    effects = {}
    for name, parents in members.items():
        rules = [{"if": {"at_least": count, "of": parents}, "is": COUNT_STATES[count]} for count in (4, 3, 2, 1)]
        effects[name] = {"states": COUNT_STATES, "rules": [*rules, {"is": "none"}]}
    observed = {name: COUNT_STATES[count] for name, count in zip(members, [*row_counts, *column_counts], strict=True)}
    expected = None
    if has_oracle:
        weights = [_compute_table_probability(row_counts, column_counts, first_entry) for first_entry in (0, 1)]
        expected = weights[1] / sum(weights)
    events = {name: DEFECT_PROBABILITY for row_names in names for name in row_names}
    return _build_case(events, effects, observed, "f_0_0", expected)


def sample_count_case(seed, size=9):
    """Build a count case from a random square, so that the evidence is possible."""
    defects = np.random.default_rng(seed).random((size, size)) < DEFECT_PROBABILITY
    defects[0, 0] = True
    row_counts = defects.sum(axis=1).clip(0, MAX_COUNT).tolist()
    column_counts = defects.sum(axis=0).clip(0, MAX_COUNT).tolist()
    return build_count_case(row_counts, column_counts)


def sample_agreement_case(seed, size=26):
    """Build units with a noisy agreement sensor on every pair. The posterior has two distant modes."""
    rng = random.Random(seed)
    prior = rng.uniform(0.48, 0.52)
    accuracy = rng.choice([0.51, 0.53, 0.6, 0.9])
    units = [f"unit_{index}" for index in range(size)]
    table = [accuracy, 1 - accuracy, 1 - accuracy, accuracy]
    effects = {
        f"{first}_{second}": {"parents": [first, second], "table": table} for first, second in combinations(units, 2)
    }
    count_weights = [
        math.comb(size, count) * (prior / (1 - prior)) ** count * (1 / accuracy - 1) ** (count * (size - count))
        for count in range(size + 1)
    ]
    expected = np.average(np.arange(size + 1) / size, weights=count_weights)
    observed = dict.fromkeys(effects, "true")
    return _build_case(dict.fromkeys(units, prior), effects, observed, rng.choice(units), expected)


def sample_parity_case(seed, size=90, check_count=76):
    """Build bits of which only parities are observed. The oracle enumerates the solutions of the linear system."""
    rng = random.Random(seed)
    prior = 0.3
    true_bits = sum((rng.random() < prior) << bit for bit in range(size))
    checks = [sorted(rng.sample(range(size), 5)) for _ in range(check_count)]
    masks = [sum(1 << bit for bit in check) for check in checks]
    solutions = [true_bits]
    for vector in _compute_null_space(masks, size):
        solutions += [solution ^ vector for solution in solutions]
    weights = [(prior / (1 - prior)) ** solution.bit_count() for solution in solutions]
    expected = np.average([solution & 1 for solution in solutions], weights=weights)

    parity_table = [row.bit_count() % 2 for row in range(32)]
    effects = {}
    observed = {}
    for index, (check, mask) in enumerate(zip(checks, masks, strict=True)):
        effects[f"check_{index}"] = {"parents": [f"bit_{bit}" for bit in check], "table": parity_table}
        observed[f"check_{index}"] = "true" if (true_bits & mask).bit_count() % 2 else "false"
    return _build_case({f"bit_{bit}": prior for bit in range(size)}, effects, observed, "bit_0", expected)


def _compute_null_space(masks, size):
    """Return a basis of the bit vectors with even parity under every mask, by Gaussian elimination over GF(2)."""
    basis = [1 << bit for bit in range(size)]
    for mask in masks:
        odd = [vector for vector in basis if (vector & mask).bit_count() % 2]
        basis = [vector for vector in basis if vector not in odd] + [vector ^ odd[0] for vector in odd[1:]]
    return basis


def sample_diagnosis_case(seed, disease_count=60, positive_count=14, negative_count=10):
    """Build rare diseases with noisy-or symptoms. The oracle is Quickscore, a sum over subsets of positive symptoms."""
    rng = np.random.default_rng(seed)
    priors = 10 ** rng.uniform(-3, -1, disease_count)
    leak = 0.01
    strengths = np.zeros((positive_count + negative_count, disease_count))
    effects = {}
    for index, row in enumerate(strengths):
        row[rng.choice(disease_count, 20, replace=False)] = rng.uniform(0.2, 0.9, 20)
        causes = {f"cause_{disease}": float(row[disease]) for disease in np.flatnonzero(row)}
        effects[f"symptom_{index}"] = {"noisy_or": {"causes": causes, "leak": leak}}

    # The terms alternate in sign and nearly cancel, so they need extended precision.
    inhibition = (1 - strengths[positive_count:].astype(np.longdouble)).prod(axis=0)[None]  # [subset, disease]
    coefficients = np.ones(1, np.longdouble)
    for row in strengths[:positive_count]:
        inhibition = np.vstack([inhibition, inhibition * (1 - row.astype(np.longdouble))])
        coefficients = np.concatenate([coefficients, -coefficients * (1 - np.longdouble(leak))])
    factors = 1 - priors.astype(np.longdouble) + priors * inhibition
    terms = coefficients * factors.prod(axis=1)
    posteriors = terms @ (priors * inhibition / factors) / terms.sum()

    target = int(posteriors.argsort()[-1 - seed % 5])
    observed = {name: "true" if index < positive_count else "false" for index, name in enumerate(effects)}
    events = {f"cause_{disease}": float(prior) for disease, prior in enumerate(priors)}
    return _build_case(events, effects, observed, f"cause_{target}", float(posteriors[target]))
