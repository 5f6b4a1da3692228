"""The cross join of people and jobs: hard constraints filter the pairs, and soft constraints give their features.

One side supplies the *subjects*, each of which becomes a case. The other side supplies the *candidates*.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from stratagem.agent.advisor.choice_set_parsing import parse_choice_sets, parse_name_column
from stratagem.agent.advisor.choice_sets import ChoiceSets, select_texts, select_values
from stratagem.agent.advisor.conditions import EntityTable, Operand, PairIndices, build_predicates
from stratagem.agent.advisor.messages import CaseSubject, Offers
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.errors import InvalidInput
from stratagem.agent.formats.tables.column_values import ColumnValues
from stratagem.agent.formats.tables.table import Table
from stratagem.agent.runtime.arrays import Bools, compute_offsets

_MAX_PAIR_COUNT = 10_000_000


class PersonJobPairs:
    """All pairs of a person and a job, with their eligibility and features under some rules.

    Attributes:
        subjects: The side that has one case for each row.
        candidates: The side that is ranked.
    """

    def __init__(self, rules: Rules, people: EntityTable, jobs: EntityTable, subject_side: CaseSubject) -> None:
        """Bind the hard constraints of `rules` to the two tables.

        Raises:
            InvalidInput: If there are no pairs or too many, or a hard constraint refers to a missing column.
        """
        pair_count = len(people.names) * len(jobs.names)
        if not 0 < pair_count <= _MAX_PAIR_COUNT:
            raise InvalidInput(
                f"{len(people.names):,} people and {len(jobs.names):,} jobs make {pair_count:,} pairs; "
                f"give from 1 to {_MAX_PAIR_COUNT:,} pairs at a time"
            )
        self._rules = rules
        self._subject_side = subject_side
        self._candidate_side = "job" if subject_side == "person" else "person"
        self._tables = {"person": people, "job": jobs}
        self.subjects = self._tables[self._subject_side]
        self.candidates = self._tables[self._candidate_side]
        self._shape = (len(self.subjects.names), len(self.candidates.names))
        self._hard_predicates = [
            predicate for condition in rules.hard for predicate in build_predicates(condition, self._tables)
        ]

    @cached_property
    def is_eligible(self) -> Bools:
        """[subject, candidate] Whether the pair satisfies every hard constraint."""
        is_eligible = np.ones(self._shape, np.bool_)
        for is_satisfied in self._satisfaction_masks:
            is_eligible &= is_satisfied
        return is_eligible

    def explain_exclusions(self, subject_index: int) -> dict[str, str]:
        """Return the violated hard constraints of each ineligible candidate of one subject, by candidate name."""
        violations: dict[int, list[str]] = {}
        for predicate, is_satisfied in zip(self._hard_predicates, self._satisfaction_masks, strict=True):
            for candidate_index in np.flatnonzero(~is_satisfied[subject_index]).tolist():
                row_by_side = {self._subject_side: subject_index, self._candidate_side: candidate_index}
                violations.setdefault(candidate_index, []).append(predicate.format_violation(row_by_side))
        return {self.candidates.names[index]: "; ".join(violations[index]) for index in sorted(violations)}

    def to_choice_sets(self, is_offered: Bools) -> ChoiceSets:
        """Return a case, with its features, for each subject that has a candidate.

        Args:
            is_offered: [subject, candidate] The pairs to include.
        """
        subject_indices, candidate_indices = is_offered.nonzero()
        sizes = is_offered.sum(axis=1)
        names = [name for name, size in zip(self.subjects.names, sizes.tolist(), strict=True) if size]
        pairs = {self._subject_side: subject_indices, self._candidate_side: candidate_indices}
        return ChoiceSets(
            ids=names,
            persons=names,
            offsets=compute_offsets(sizes[sizes > 0]),
            candidates=select_texts(self.candidates.names, candidate_indices),
            columns=self._compute_features(pairs),
            chosen=np.zeros(len(subject_indices)),
        )

    @cached_property
    def _satisfaction_masks(self) -> list[Bools]:
        """For each hard predicate, whether it holds, as [subject, candidate]."""
        subject_count, candidate_count = self._shape
        all_pairs = {
            self._subject_side: np.arange(subject_count)[:, None],
            self._candidate_side: np.arange(candidate_count),
        }
        return [
            np.broadcast_to(predicate.compute_degrees(all_pairs) == 1, self._shape)
            for predicate in self._hard_predicates
        ]

    def _compute_features(self, pairs: PairIndices) -> dict[str, ColumnValues]:
        """Return the degree of each soft constraint and the value of each feature column, as [pair]."""
        features: dict[str, ColumnValues] = {}
        for name, condition in self._rules.soft.items():
            degrees = [predicate.compute_degrees(pairs) for predicate in build_predicates(condition, self._tables)]
            features[name] = np.prod(degrees, axis=0)
        for reference in self._list_feature_references():
            operand = Operand(reference, self._tables)
            features[operand.name] = select_values(operand.values, operand.select_rows(pairs))
        return features

    def _list_feature_references(self) -> list[str]:
        """Return the declared feature columns, or all columns if the rules declare no feature of either kind."""
        if self._rules.soft or self._rules.features:
            return self._rules.features
        return [
            f"{side}.{column_name}"
            for side, table in self._tables.items()
            for column_name in table.columns
            if column_name not in ("capacity", self._candidate_side)
        ]


class ResolvedOffers(NamedTuple):
    """The cases of a request.

    Attributes:
        choice_sets: The cases that have at least one eligible candidate.
        pairs: The cross join that they come from, or None if the request gave explicit cases.
    """

    choice_sets: ChoiceSets
    pairs: PersonJobPairs | None


def build_choice_sets(offers: Offers, rules: Rules) -> ResolvedOffers:
    """Parse the explicit cases of `offers`, or pair its people and jobs under `rules`.

    Raises:
        InvalidInput: If a table is invalid, or lacks a column that the rules use.
    """
    if offers.cases is not None:
        return ResolvedOffers(parse_choice_sets(offers.cases), None)
    assert offers.people is not None
    assert offers.jobs is not None
    people = _parse_entity_table(offers.people, "person", "people")
    jobs = _parse_entity_table(offers.jobs, "job", "jobs")
    pairs = PersonJobPairs(rules, people, jobs, offers.for_each)
    return ResolvedOffers(pairs.to_choice_sets(pairs.is_eligible), pairs)


def _parse_entity_table(table: Table, key_column: str, field_name: str) -> EntityTable:
    """Check that `key_column` names each row uniquely. Errors refer to the request field `field_name`."""
    columns = table.to_dict()
    try:
        names, codes = parse_name_column(columns, key_column)
    except InvalidInput as error:
        raise InvalidInput(error.message, (field_name,)) from None
    if len(names) < len(codes):
        raise InvalidInput(f"{names[np.bincount(codes).argmax()]} has several rows; keep one", (field_name,))
    return EntityTable(names, columns)
