"""Ranks the candidates of each case by decreasing score, lazily and in batches of bounded size."""

from collections.abc import Iterator

import numpy as np

from stratagem.agent.advisor.choice_sets import ChoiceSets, select_texts
from stratagem.agent.advisor.eligibility import PersonJobPairs, ResolvedOffers, build_choice_sets
from stratagem.agent.advisor.messages import Offers, Ranking
from stratagem.agent.advisor.scorer import SCORING_BATCH_ROW_COUNT, Scorer

# The fields of a `Ranking` by name. They are collected first, so that each ranking is validated only once.
_RankingFields = dict[str, object]


def rank(scorer: Scorer, offers: Offers) -> Iterator[Ranking]:
    """Return an iterator over one ranking for each case of `offers`. Nothing is stored, so the rankings have no id.

    Raises:
        InvalidInput: If a table is invalid, or (during iteration) lacks a feature that the model uses.
    """
    return iterate_rankings(scorer, build_choice_sets(offers, scorer.rules))


def format_ranking_id(id_prefix: str, case_index: int) -> str:
    """Return the id of one ranking of a request. `case_index` counts the cases that have a candidate."""
    return f"{id_prefix}-{case_index}"


def iterate_rankings(
    scorer: Scorer, offers: ResolvedOffers, id_prefix: str = "", version: int = 0
) -> Iterator[Ranking]:
    """Yield one ranking for each case, including an empty one for a person or job without an eligible candidate.

    Args:
        scorer: The model.
        offers: The cases.
        id_prefix: The prefix of the ranking ids. If it is empty, the rankings have no id.
        version: The model version to report.
    """
    all_fields = _rank_cases(scorer, offers.choice_sets, id_prefix)
    if offers.pairs:
        all_fields = _add_exclusions(all_fields, offers.pairs)
    for fields in all_fields:
        fields["version"] = version
        yield Ranking.model_validate(fields)


def _rank_cases(scorer: Scorer, choice_sets: ChoiceSets, id_prefix: str) -> Iterator[_RankingFields]:
    """Yield the fields of each case's ranking, with its id."""
    if not len(choice_sets):
        return
    batches = choice_sets.iterate_batches(SCORING_BATCH_ROW_COUNT)
    all_fields = (fields for batch in batches for fields in _rank_batch(scorer, batch))
    for case_index, fields in enumerate(all_fields):
        if id_prefix:
            fields["id"] = format_ranking_id(id_prefix, case_index)
        yield fields


def _rank_batch(scorer: Scorer, batch: ChoiceSets) -> Iterator[_RankingFields]:
    """Score all rows of `batch` at once, and yield the fields of each case's ranking."""
    prediction = scorer.predict(batch)
    row_order = np.lexsort((-prediction.scores, batch.case_indices))
    candidates = select_texts(batch.candidates, row_order)
    probabilities = prediction.probabilities.chosen[row_order].tolist()
    scores = prediction.scores[row_order].tolist()
    contributions = list(zip(scorer.encoding.names, prediction.contributions[row_order].T.tolist(), strict=True))
    none_probabilities = prediction.probabilities.none.tolist()
    for case_id, none_probability, rows in zip(batch.ids, none_probabilities, batch.iterate_row_slices(), strict=True):
        reaches_threshold = probabilities[rows.start] >= scorer.summary.threshold
        yield {
            "case": case_id,
            "candidates": candidates[rows],
            "probabilities": probabilities[rows],
            "scores": scores[rows],
            "contributions": {name: column[rows] for name, column in contributions},
            "base": scorer.intercept,
            "none": none_probability,
            "pick": candidates[rows.start] if reaches_threshold else None,
        }


def _add_exclusions(ranked_cases: Iterator[_RankingFields], pairs: PersonJobPairs) -> Iterator[_RankingFields]:
    """Yield fields for every subject. `ranked_cases` covers only those that have an eligible candidate."""
    has_candidates = pairs.is_eligible.any(axis=1).tolist()
    for subject_index, name in enumerate(pairs.subjects.names):
        fields: _RankingFields = {"case": name, "excluded": pairs.explain_exclusions(subject_index)}
        if has_candidates[subject_index]:
            fields |= next(ranked_cases)
        yield fields
