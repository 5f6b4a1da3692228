"""Assigns candidates to a batch of cases, by maximum-weight capacitated bipartite matching on a model's predictions."""

import numpy as np

from stratagem.agent.advisor.choice_sets import ChoiceSets
from stratagem.agent.advisor.conditions import EntityTable
from stratagem.agent.advisor.eligibility import build_choice_sets
from stratagem.agent.advisor.messages import MAX_CAPACITY, Assignment, Offers, Placement, Quotas
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.advisor.scorer import SCORING_BATCH_ROW_COUNT, Scorer
from stratagem.agent.errors import InvalidInput, format_unknown_name
from stratagem.agent.formats.tables.column_values import ColumnValues, factorize_texts
from stratagem.agent.formats.tables.type_inference import ParsedColumn
from stratagem.agent.runtime.arrays import Floats
from stratagem.agent.runtime.matching import solve_capacitated_matching


def assign(scorer: Scorer, offers: Offers, quotas: Quotas | None = None, rules: Rules | None = None) -> Assignment:
    """Give each case at most one candidate, within the candidates' capacities, for the maximum total.

    Args:
        scorer: The model.
        offers: The cases, or people and jobs. A column `capacity` of the candidates limits their number of cases.
        quotas: Capacities that override the column, and whether to sum probabilities or scores.
        rules: The rules that pair people and jobs. The default is those of `scorer`.

    Raises:
        InvalidInput: If a table or a capacity is invalid, or `offers.for_each` is `job`.
    """
    if offers.for_each == "job":
        raise InvalidInput("must be 'person' for an assignment, got 'job'; omit it", ("for_each",))
    quotas = quotas or Quotas()
    choice_sets, pairs = build_choice_sets(offers, rules or scorer.rules)
    all_case_ids = pairs.subjects.names if pairs else choice_sets.ids
    if not len(choice_sets):
        return Assignment(unassigned=all_case_ids, total=0)

    probabilities, scores = _predict_in_batches(scorer, choice_sets)
    weights = probabilities if quotas.by == "probability" else scores
    candidate_table = pairs.candidates if pairs else EntityTable(choice_sets.candidates, choice_sets.columns)
    capacity_by_name = _resolve_capacities(candidate_table, quotas)
    candidate_names, candidate_indices = factorize_texts(choice_sets.candidates)
    capacities = np.array([capacity_by_name[name] for name in candidate_names])
    matched_rows = solve_capacitated_matching(choice_sets.case_indices, candidate_indices, weights, capacities)

    placements = [
        Placement(
            case=choice_sets.ids[choice_sets.case_indices[row]],
            candidate=choice_sets.candidates[row],
            probability=probabilities[row],
            score=scores[row],
        )
        for row in matched_rows.tolist()
    ]
    assigned_ids = {placement.case for placement in placements}
    unassigned_ids = [case_id for case_id in all_case_ids if case_id not in assigned_ids]
    return Assignment(placements=placements, unassigned=unassigned_ids, total=weights[matched_rows].sum())


def _predict_in_batches(scorer: Scorer, choice_sets: ChoiceSets) -> tuple[Floats, Floats]:
    """Return the probabilities and the scores, each [row], without keeping the contributions in memory."""
    probabilities = []
    scores = []
    for batch in choice_sets.iterate_batches(SCORING_BATCH_ROW_COUNT):
        prediction = scorer.predict(batch)
        probabilities.append(prediction.probabilities.chosen)
        scores.append(prediction.scores)
    return np.concatenate(probabilities), np.concatenate(scores)


def _resolve_capacities(candidates: EntityTable, quotas: Quotas) -> dict[str, int]:
    """Return each candidate's capacity: from `quotas.capacity`, else the column `capacity`, else the default."""
    capacities = dict.fromkeys(candidates.names, quotas.default_capacity)
    unknown_names = quotas.capacity.keys() - capacities.keys()
    if unknown_names:
        name = min(unknown_names)
        raise InvalidInput(format_unknown_name("candidate", name, capacities), ("capacity", name))
    if "capacity" in candidates.columns:
        capacities |= _parse_capacity_column(candidates.names, candidates.columns["capacity"])
    return capacities | quotas.capacity


def _parse_capacity_column(names: list[str], column: ColumnValues) -> dict[str, int]:
    """Return the capacities that `column` gives. A name may occur in several rows, which must agree."""

    def format_location(row: int) -> str:
        return f"capacity of {names[row]}"

    values = ParsedColumn(column).require_numbers(format_location) if isinstance(column, list) else column
    rows = np.flatnonzero(~np.isnan(values))
    capacities: dict[str, int] = {}
    for row, value in zip(rows.tolist(), values[rows].tolist(), strict=True):
        if not (0 <= value <= MAX_CAPACITY and value.is_integer()):
            message = f"must be an integer from 0 to {MAX_CAPACITY:,}, got {value:g}"
            raise InvalidInput(message, source=format_location(row))
        capacity = capacities.setdefault(names[row], int(value))
        if capacity != value:
            message = f"must be the same in all rows, got {capacity} and {value:g}"
            raise InvalidInput(message, source=format_location(row))
    return capacities
