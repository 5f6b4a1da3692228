"""Fills vacancies by maximum-weight bipartite matching, with each person in at most one."""

from collections.abc import Sequence

import numpy as np

from stratagem.agent.execution.staffing.protocol import Vacancy
from stratagem.agent.model.schema.mission import Mission
from stratagem.agent.runtime.arrays import to_int_array
from stratagem.agent.runtime.matching import solve_capacitated_matching

_FILLED_POSITION_WEIGHT = 1e11  # Outweighs any sum of scores.


def fill_vacancies(
    mission: Mission, vacancies: Sequence[Vacancy], scores: Sequence[Sequence[float]]
) -> list[list[str]]:
    """Fill as many positions as possible and, subject to that, maximize the total score.

    Args:
        mission: Gives the number of positions of each vacancy, in its action's `staff`.
        vacancies: The vacancies of one step.
        scores: [vacancy, candidate], for each of `Vacancy.people`.

    Returns:
        The names of the people assigned to each vacancy.
    """
    people = sorted({name for vacancy in vacancies for name in vacancy.people})
    index_by_person = {name: index for index, name in enumerate(people)}
    # The graph has an edge for each candidate of each vacancy.
    edge_people = to_int_array(index_by_person[name] for vacancy in vacancies for name in vacancy.people)
    edge_vacancies = to_int_array(index for index, vacancy in enumerate(vacancies) for _ in vacancy.people)
    edge_weights = np.array([score for row in scores for score in row]) + _FILLED_POSITION_WEIGHT
    position_counts = to_int_array(mission.actions[vacancy.action].staff[vacancy.job] for vacancy in vacancies)
    edges = solve_capacitated_matching(edge_people, edge_vacancies, edge_weights, position_counts, solver="dense")
    assigned_people: list[list[str]] = [[] for _ in vacancies]
    for edge in edges.tolist():
        assigned_people[edge_vacancies[edge]].append(people[edge_people[edge]])
    return assigned_people
