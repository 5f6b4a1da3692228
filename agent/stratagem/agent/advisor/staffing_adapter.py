"""Adapts an advisor to the `StaffingAdvisor` protocol of runs. Each vacancy is a case, with people as candidates."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from stratagem.agent.advisor.choice_sets import ChoiceSets
from stratagem.agent.advisor.conditions import EntityTable
from stratagem.agent.advisor.eligibility import PersonJobPairs
from stratagem.agent.advisor.local_advisors import LocalAdvisors
from stratagem.agent.advisor.repository import AdvisorRepository, DecisionBatch
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.advisor.serialization import compute_choice_digests
from stratagem.agent.errors import AlreadyExists, NotFound
from stratagem.agent.execution.staffing.protocol import StaffSelection, Vacancy
from stratagem.agent.formats.tables.table import Table
from stratagem.agent.model.schema.mission import Mission


class RosterStaffingAdvisor:
    """Ranks the people of a mission's roster with a named advisor, and records who was selected."""

    def __init__(self, advisors: LocalAdvisors, name: str | None) -> None:
        """Use the advisor `name`. If it is None, use the mission's name; the first selection creates that advisor."""
        self._advisors = advisors
        self._name = name

    def find_ineligible(self, mission: Mission) -> dict[tuple[str, str], str]:
        """Return the violated hard constraints of each (person, job) of the roster that the advisor excludes.

        Raises:
            NotFound: If the advisor was named explicitly and does not exist.
        """
        repository = self._advisors.get_repository(self._name) if self._name else self._find_repository(mission)
        jobs = sorted({job for person in mission.roster.values() for job in person.jobs})
        if not (repository and jobs):
            return {}
        _ = repository.serving_scorer  # Load the model now, before the time limit of the first decision starts.
        pairs = _pair_roster(repository.rules, mission, [Vacancy(action="", job=job, people=[]) for job in jobs])
        return {
            (person, job): reason
            for job_index, job in enumerate(jobs)
            for person, reason in pairs.explain_exclusions(job_index).items()
            if job in mission.roster[person].jobs
        }

    def predict_selection_probabilities(self, mission: Mission, vacancies: Sequence[Vacancy]) -> list[list[float]]:
        """Return the probability that each person is selected, [vacancy, candidate]; uniform without an advisor."""
        repository = self._find_repository(mission)
        fillable_vacancies = [vacancy for vacancy in vacancies if vacancy.people]
        if not (repository and fillable_vacancies):
            return [[1 / len(vacancy.people) for _ in vacancy.people] for vacancy in vacancies]
        choice_sets = _build_vacancy_cases(repository.rules, mission, fillable_vacancies)
        prediction = repository.serving_scorer.predict(choice_sets, is_lenient=True)
        probabilities = prediction.probabilities.chosen.tolist()
        row_slices = choice_sets.iterate_row_slices()
        return [probabilities[next(row_slices)] if vacancy.people else [] for vacancy in vacancies]

    def record_selections(self, mission: Mission, selection_by_key: Mapping[str, StaffSelection]) -> None:
        """Record decisions, and create the advisor if necessary.

        Args:
            mission: The mission with the roster.
            selection_by_key: The operator's selections. A later selection replaces one with the same key.
        """
        if not selection_by_key:
            return
        repository = self._find_repository(mission) or self._create_repository(mission)
        keys = list(selection_by_key)
        selections = selection_by_key.values()
        choice_sets = _build_vacancy_cases(repository.rules, mission, [selection.vacancy for selection in selections])
        is_chosen = [
            person in selection.selected_people for selection in selections for person in selection.vacancy.people
        ]
        decisions = replace(choice_sets, ids=keys, persons=keys, chosen=np.array(is_chosen, np.float64))
        batch = DecisionBatch(decisions, keys, compute_choice_digests(decisions))
        self._advisors.record_decisions(repository, [batch], allows_corrections=True)

    def _find_repository(self, mission: Mission) -> AdvisorRepository | None:
        try:
            return self._advisors.get_repository(self._name or mission.name)
        except NotFound:
            return None

    def _create_repository(self, mission: Mission) -> AdvisorRepository:
        name = self._name or mission.name
        with suppress(AlreadyExists):  # Another process may create it first.
            self._advisors.create(name)
        return self._advisors.get_repository(name)


def _pair_roster(rules: Rules, mission: Mission, vacancies: Sequence[Vacancy]) -> PersonJobPairs:
    """Pair the job and action of each vacancy with all people of the roster, sorted by name."""
    person_names = sorted(mission.roster)
    person_rows = [{**mission.roster[name].features, "person": name} for name in person_names]
    people = EntityTable(person_names, Table.parse(person_rows, ("roster",)).to_dict())
    vacancy_rows = [
        {**mission.jobs.get(vacancy.job, {}), "job": vacancy.job, "action": vacancy.action} for vacancy in vacancies
    ]
    # Parse all jobs and then drop them, so that a column exists even if these vacancies have no value for it.
    job_columns = Table.parse([*vacancy_rows, *mission.jobs.values()], ("jobs",)).to_dict()
    jobs = EntityTable(
        names=[vacancy.job for vacancy in vacancies],
        columns={name: values[: len(vacancies)] for name, values in job_columns.items()},
    )
    return PersonJobPairs(rules, people, jobs, "job")


def _build_vacancy_cases(rules: Rules, mission: Mission, vacancies: Sequence[Vacancy]) -> ChoiceSets:
    """Return one case for each vacancy that has people, with those people as its candidates."""
    pairs = _pair_roster(rules, mission, vacancies)
    return pairs.to_choice_sets(np.array([np.isin(pairs.candidates.names, vacancy.people) for vacancy in vacancies]))
