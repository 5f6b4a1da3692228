"""Runs and queries that observe the row and column counts of a hidden Boolean grid, which is too wide to eliminate.

The oracle sums over binary matrices with given margins by dynamic programming. Columns with the same remaining count
are exchangeable, so the state is a multiset. A margin is `(count, is_lower_bound)`.
"""

import math
import random
from collections import Counter
from functools import cache
from itertools import product

import numpy as np

from tests.calibration.belief_checks import Posterior, QueryCase, RunCase, build_boolean_marginal
from tests.calibration.generation import build_idle_plan, format_bif, sample_settings
from tests.calibration.plan_checks import PlanOracle, TrueValue


def decrement_margin(margin):
    count, is_lower_bound = margin
    return max(0, count - 1), is_lower_bound


def compute_cell_marginals(row_margins, column_margins, p):
    """Return each cell's posterior, with shape [row, column], if cells are independently true with probability `p`."""
    odds = p / (1 - p)

    def sum_first_row(row_margin, columns, later_rows, fixed_columns=()):
        """Return the total weight, where the first row may use `columns` and later rows also `fixed_columns`."""
        row_count, is_lower_bound = row_margin
        groups = Counter(columns)
        max_count = len(columns) if is_lower_bound else row_count
        choices = [range(1 if margin == (0, False) else min(size, max_count) + 1) for margin, size in groups.items()]
        total = 0.0
        for counts in product(*choices):
            if not row_count <= sum(counts) <= max_count:
                continue
            weight = odds ** sum(counts)
            remaining_columns = list(fixed_columns)
            for (margin, size), count in zip(groups.items(), counts, strict=True):
                weight *= math.comb(size, count)
                remaining_columns += [decrement_margin(margin)] * count + [margin] * (size - count)
            total += weight * sum_matrices(later_rows, tuple(sorted(remaining_columns)))
        return total

    @cache
    def sum_matrices(rows, columns):
        if columns[-1][0] > len(rows):
            return 0.0
        return sum_first_row(rows[0], columns, rows[1:]) if rows else 1.0

    def sort_without(margins, excluded_margin):
        return tuple(sorted((Counter(margins) - Counter([excluded_margin])).elements()))

    @cache
    def sum_with_true_cell(row_margin, column_margin):
        if (0, False) in (row_margin, column_margin):
            return 0.0
        other_columns = sort_without(column_margins, column_margin)
        other_rows = sort_without(row_margins, row_margin)[::-1]
        fixed_columns = [decrement_margin(column_margin)]
        return odds * sum_first_row(decrement_margin(row_margin), other_columns, other_rows, fixed_columns)

    total = sum_matrices(tuple(sorted(row_margins, reverse=True)), tuple(sorted(column_margins)))
    return np.array([[sum_with_true_cell(row, column) for column in column_margins] for row in row_margins]) / total


def build_query_network(lines, p, max_count):
    """Return BIF variables in which each line's count is the last of a chain of saturating partial sums."""
    variables = {cell: ([], np.array([1 - p, p])) for cells in lines.values() for cell in cells}
    identity = np.eye(max_count + 1)
    adder = identity[np.minimum(np.add.outer(range(max_count + 1), range(2)), max_count)]
    for line, cells in lines.items():
        names = [*(f"{line}_sum_{index}" for index in range(len(cells) - 1)), line]
        variables[names[0]] = ([cells[0]], identity[:2])
        for previous_name, name, cell in zip(names[:-1], names[1:], cells[1:], strict=True):
            variables[name] = ([previous_name, cell], adder)
    return variables


def build_count_effect(cells, max_count):
    rules = [{"if": {"at_least": count, "of": cells}, "is": f"s{count}"} for count in range(max_count, 0, -1)]
    return {"states": [f"s{count}" for count in range(max_count + 1)], "rules": [*rules, {"is": "s0"}]}


def generate_case(seed, is_small=False):
    rng = random.Random(seed)
    shape = (2, 3) if is_small else (rng.randint(6, 12), rng.randint(6, 12))
    p = 0.5 if is_small else rng.choice([0.1, 0.15, 0.2])
    grid = np.reshape([rng.random() < p for _ in np.ndindex(shape)], shape)
    cells = np.reshape([f"cell_{row}_{column}" for row, column in np.ndindex(shape)], shape)
    lines = {f"row_{index}": row for index, row in enumerate(cells.tolist())}
    lines |= {f"column_{index}": column for index, column in enumerate(cells.T.tolist())}
    true_counts = [*grid.sum(axis=1).tolist(), *grid.sum(axis=0).tolist()]
    # The last state means "at least max_count". At most two lines are in it, which keeps the oracle fast.
    max_count = 2 if is_small else sorted(true_counts)[-3] + 1
    margins = [(min(count, max_count), count >= max_count) for count in true_counts]
    probabilities = compute_cell_marginals(margins[: shape[0]], margins[shape[0] :], p)
    probability_by_cell = dict(zip(cells.ravel().tolist(), probabilities.ravel().tolist(), strict=True))
    observed = {line: f"s{count}" for line, (count, _) in zip(lines, margins, strict=True)}
    target = rng.choice([cell for cell, probability in probability_by_cell.items() if probability > 0] or ["cell_0_0"])
    settings = sample_settings(rng, seed, evaluations=2)

    if not is_small and rng.random() < 0.3:
        text = format_bif(build_query_network(lines, p, max_count))
        queried_cells = [target, *rng.sample(list(probability_by_cell), 3)]
        marginals = {cell: {"s1": probability_by_cell[cell]} for cell in queried_cells}
        return QueryCase("network.bif", text, {"given": observed}, settings, marginals, is_tractable=False)

    mission = {
        "horizon": 2,
        "events": {cell: {"p": p, "seen": "never"} for cell in probability_by_cell},
        "effects": {line: build_count_effect(line_cells, max_count) for line, line_cells in lines.items()},
        "objective": "sum",
        "goals": [{"node": target, "at": [1]}],
    }
    reports = [{"step": 1, "observed": observed, "done": {}}, {"step": 2, "observed": {}, "done": {}}]
    if rng.random() < 0.3:
        reports.insert(0, {"step": 1, "observed": {line: observed[line] for line in list(lines)[: shape[0]]}})

    def compute_posterior(reports):
        is_first_step = reports[-1]["step"] == 1
        marginals = {
            cell: build_boolean_marginal(probability if is_first_step else p)
            for cell, probability in probability_by_cell.items()
        }
        value = TrueValue(probability_by_cell[target])
        return Posterior(marginals, PlanOracle(mission, lambda _: value, [build_idle_plan(2)]))

    checked_counts = {len(reports) - 1, len(reports)}
    return RunCase(mission, settings, reports, checked_counts, compute_posterior, is_tractable=False)
