"""Joins the detailer's feedback to the stored case of a ranking, which gives a decision to train on."""

from dataclasses import replace

import numpy as np

from stratagem.agent.advisor.choice_sets import ChoiceSets, concatenate_choice_sets, select_texts, select_values
from stratagem.agent.advisor.eligibility import build_choice_sets
from stratagem.agent.advisor.messages import Feedback, Offers
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.errors import InvalidInput
from stratagem.agent.model.nodes import find_state
from stratagem.agent.runtime.arrays import to_int_array


def apply_feedback(case: ChoiceSets, feedback: Feedback, rules: Rules) -> tuple[ChoiceSets, list[str]]:
    """Mark the chosen candidates of a ranked case.

    Args:
        case: One case, as it was ranked.
        feedback: The choice. A chosen candidate that was not ranked is added if `feedback.unlisted` has its features.
        rules: The rules that compute the features of such a candidate.

    Returns:
        The decision, and the sorted names of the chosen candidates that are not in it for lack of features.

    Raises:
        InvalidInput: If `feedback.unlisted` is given, but lacks the case or a chosen candidate.
    """
    unlisted_names = [name for name in feedback.chosen if find_state(name, case.candidates) is None]
    if unlisted_names and feedback.unlisted:
        case = _append_candidates(case, unlisted_names, _find_case(feedback.unlisted, case.ids[0], rules))
        unlisted_names = []
    chosen = np.zeros(len(case.candidates))
    for name in feedback.chosen:
        row = find_state(name, case.candidates)
        if row is not None:
            chosen[row] = 1
    columns = dict(case.columns)
    if feedback.detailer:
        columns["detailer"] = [feedback.detailer] * len(chosen)
    return replace(case, columns=columns, chosen=chosen), sorted(set(unlisted_names))


def _find_case(offers: Offers, case_id: str, rules: Rules) -> ChoiceSets:
    """Return the case `case_id` of `offers`, or its only case, without applying the hard constraints."""
    choice_sets = build_choice_sets(offers, rules.model_copy(update={"hard": []})).choice_sets
    case_index = 0
    if len(choice_sets) > 1:
        if case_id not in choice_sets.ids:
            raise InvalidInput(f"has no case {case_id}; include the case that was ranked", ("unlisted",))
        case_index = choice_sets.ids.index(case_id)
    return choice_sets.select_cases(to_int_array([case_index]))


def _append_candidates(case: ChoiceSets, names: list[str], source_case: ChoiceSets) -> ChoiceSets:
    """Return `case` extended by the rows of `source_case` for the candidates `names`."""
    source_rows = set()
    for name in names:
        row = find_state(name, source_case.candidates)
        if row is None:
            raise InvalidInput(f"has no candidate {name!r}; add a row for it", ("unlisted",))
        source_rows.add(row)
    rows = to_int_array(sorted(source_rows))
    # The new rows have no case id of their own: the offsets below merge them into the one case.
    new_rows = ChoiceSets(
        ids=[],
        persons=[],
        offsets=to_int_array([0, len(rows)]),
        candidates=select_texts(source_case.candidates, rows),
        columns={
            name: select_values(values, rows) for name, values in source_case.columns.items() if name in case.columns
        },
        chosen=np.zeros(len(rows)),
    )
    extended = concatenate_choice_sets([case, new_rows])
    return replace(extended, offsets=to_int_array([0, len(extended.candidates)]))
