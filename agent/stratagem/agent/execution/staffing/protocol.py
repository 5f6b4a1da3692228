"""The interface through which a run uses an advisor. The advisor package implements it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from stratagem.agent.model.schema.mission import Mission


class Vacancy(NamedTuple):
    """One job of one action at one step, which may need several people.

    Attributes:
        action: The action's name.
        job: The job's name.
        people: The names of the candidates.
    """

    action: str
    job: str
    people: list[str]


class StaffSelection(NamedTuple):
    """The people whom the operator selected for a vacancy, which is one training example for the advisor."""

    vacancy: Vacancy
    selected_people: list[str]


class StaffingAdvisor(Protocol):
    """A choice model of the operator's staffing decisions."""

    def find_ineligible(self, mission: Mission, /) -> dict[tuple[str, str], str]:
        """Return the (person, job) pairs of the roster that a hard constraint excludes, each with the reason."""

    def predict_selection_probabilities(self, mission: Mission, vacancies: Sequence[Vacancy], /) -> list[list[float]]:
        """Return [vacancy, candidate], the probability that the operator selects each of `Vacancy.people`."""

    def record_selections(self, mission: Mission, selection_by_key: Mapping[str, StaffSelection], /) -> None:
        """Store training examples. A selection replaces an earlier one with the same key."""
