"""Synthetic data for the advisor: sailors and jobs of the shape that its paper describes, and a simulated detailer.

A *detailer* is the person who assigns sailors to jobs. The simulated one follows a multinomial logit choice model.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stratagem.agent.advisor import Offers, Rules, Table
from stratagem.agent.advisor.choice_sets import ChoiceSets
from stratagem.agent.advisor.eligibility import build_choice_sets
from stratagem.agent.runtime.arrays import Floats

NAVY_RULES = Rules.parse(
    {
        "include": "paper",
        "hard": [
            {"person": "qualifications", "includes": "job.needs"},
            {"person": "free_from", "at_most": "job.starts"},
            {"person": "grade", "at_least": "job.min_grade"},
            {"person": "evaluation", "at_least": "job.min_evaluation"},
        ],
    }
)
_REGION_BY_PORT = {
    "norfolk": "east",
    "mayport": "east",
    "everett": "west",
    "coronado": "west",
    "rota": "abroad",
    "atsugi": "abroad",
}
_SKILLS = ["hydraulics", "electrical", "engines", "cryogenics", "cranes", "welding"]
_SKILLS_PER_PERSON = 2
_PREFERRED_PORT_COUNT = 3
_FIRST_DATE = np.datetime64("2030-01-01")
_MAX_GRADE_DEFICIT = 2  # A job accepts this many grades below its own.

# Half-open ranges of the uniformly distributed attributes.
_GRADE_RANGE = (4, 8)
_PRIORITY_RANGE = (1, 6)
_EVALUATION_RANGE = (3, 4)
_AVAILABLE_DAY_RANGE = (0, 60)
_START_DAY_RANGE = (30, 180)
_EVALUATION_THRESHOLD_RANGE = (0, 20)  # Before a common shift sets the number of eligible pairs.


@dataclass
class SimulatedDetailer:
    """A multinomial logit model with an outside option: for each person it chooses one job, or none.

    Attributes:
        weights: The utility of one unit of each feature, by the feature's name.
        rng: The source of the choices.
        inverse_temperature: The scale of the utilities. A higher one makes the choices less random.
        threshold: The utility of choosing no job.
    """

    weights: Mapping[str, float]
    rng: np.random.Generator
    inverse_temperature: float = 14
    threshold: float = 0.5

    def shift_weights(self, target_weights: Mapping[str, float], fraction: float = 1) -> None:
        """Move the weights by `fraction` of their distance to `target_weights`, to simulate concept drift."""
        self.weights = {
            name: (1 - fraction) * self.weights.get(name, 0) + fraction * target_weights.get(name, 0)
            for name in sorted({*self.weights, *target_weights})
        }

    def compute_choice_probabilities(self, choice_sets: ChoiceSets) -> Floats:
        """Return the true probability [row] that each candidate is chosen."""
        case_indices = choice_sets.case_indices
        utilities = np.zeros(len(case_indices))
        for name, weight in self.weights.items():
            utilities += weight * choice_sets.get_numeric_column(name)
        odds = np.exp(self.inverse_temperature * (utilities - self.threshold))
        probabilities: Floats = odds / (1 + np.bincount(case_indices, odds))[case_indices]
        return probabilities

    def sample_choices(self, choice_sets: ChoiceSets) -> Floats:
        """Return 1 for each row that is chosen, at most one in each choice set, and 0 for the others."""
        probabilities = self.compute_choice_probabilities(choice_sets)
        # Inverse transform sampling of all choice sets at once, on one cumulative sum.
        interval_ends = probabilities.cumsum()
        set_starts = np.append(0, interval_ends)[choice_sets.offsets[:-1]]
        points = (set_starts + self.rng.random(len(choice_sets)))[choice_sets.case_indices]
        return np.where((interval_ends - probabilities <= points) & (points < interval_ends), 1.0, 0.0)

    def sample_decisions(self, offers: Offers, rules: Rules = NAVY_RULES) -> Table:
        """Return a training table: the pairs of `offers` that are eligible under `rules`, with a column `chosen`."""
        choice_sets, _ = build_choice_sets(offers, rules)
        return Table.from_columns(choice_sets.to_table().to_dict() | {"chosen": self.sample_choices(choice_sets)})


def generate_navy_offers(
    rng: np.random.Generator, person_count: int = 467, job_count: int = 167, pair_count: int = 1277, prefix: str = ""
) -> Offers:
    """Return random sailors and jobs, of which exactly `pair_count` pairs are eligible under `NAVY_RULES`.

    The default sizes are the paper's. Every name starts with `prefix`.
    """
    ports = list(_REGION_BY_PORT)
    home_ports = rng.choice(ports, person_count)
    job_ports = rng.choice(ports, job_count)
    job_grades = rng.integers(*_GRADE_RANGE, job_count)
    person_columns = {
        "person": [f"{prefix}sailor_{index + 1}" for index in range(person_count)],
        "grade": rng.integers(*_GRADE_RANGE, person_count),
        "qualifications": [
            rng.choice(_SKILLS, _SKILLS_PER_PERSON, replace=False).tolist() for _ in range(person_count)
        ],
        "free_from": _FIRST_DATE + rng.integers(*_AVAILABLE_DAY_RANGE, person_count),
        "evaluation": rng.uniform(*_EVALUATION_RANGE, person_count),
        "region": [_REGION_BY_PORT[port] for port in home_ports],
        "wants": [rng.choice(ports, _PREFERRED_PORT_COUNT, replace=False).tolist() for _ in range(person_count)],
    }
    job_columns = {
        "job": [f"{prefix}job_{index + 1}" for index in range(job_count)],
        "grade": job_grades,
        "min_grade": job_grades - _MAX_GRADE_DEFICIT,
        "needs": rng.choice(_SKILLS, job_count),
        "starts": _FIRST_DATE + rng.integers(*_START_DAY_RANGE, job_count),
        "min_evaluation": np.zeros(job_count),
        "priority": rng.integers(*_PRIORITY_RANGE, job_count),
        "location": job_ports,
        "region": [_REGION_BY_PORT[port] for port in job_ports],
    }
    people = Table.parse(person_columns)
    thresholds = rng.uniform(*_EVALUATION_THRESHOLD_RANGE, job_count)

    # Among the pairs that meet the other rules, shift the thresholds so that exactly `pair_count` exceed them.
    _, eligibility = build_choice_sets(Offers(people=people, jobs=Table.parse(job_columns)), NAVY_RULES)
    assert eligibility
    margins = np.sort(np.subtract.outer(people.to_dict()["evaluation"], thresholds)[eligibility.is_eligible])
    shift = margins[-pair_count - 1 : -pair_count + 1].mean()
    return Offers(people=people, jobs=Table.parse(job_columns | {"min_evaluation": thresholds + shift}))
