"""A chance constraint holds over the distribution of all observation histories of a run."""

import random
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import pytest
from pytest import approx

from stratagem.agent import LocalAgent, Mission, Report, Settings
from stratagem.agent.storage import MemoryStore

# The timing, the state and the bound of a constraint that limits the probability of a failure.
CONSTRAINT_FORMS = [
    ({"by": 3}, "true", "max"),
    ({"during": "1..3"}, "false", "min"),
    ({"at": [2, 3]}, "true", "max"),
    ({"at": [3]}, "false", "min"),
]


class StepRecord(NamedTuple):
    has_storm: bool
    is_rushed: bool
    has_failure: bool


@dataclass(frozen=True)
class HazardModel:
    """Three steps in which rushing may cause a failure. The risk depends on a hidden defect and a visible storm."""

    defect_probability: float
    storm_probability: float
    rush_failure_probabilities: dict  # By (has_defect, has_storm).
    base_failure_probability: float
    rewards: list
    constraint: dict

    @classmethod
    def generate_random(cls, seed):
        rng = random.Random(seed)
        timing, state, bound = CONSTRAINT_FORMS[seed % len(CONSTRAINT_FORMS)]
        risk = rng.uniform(0.08, 0.25) if "at" in timing else rng.uniform(0.15, 0.45)
        return cls(
            defect_probability=rng.uniform(0.2, 0.6),
            storm_probability=rng.uniform(0.2, 0.6),
            rush_failure_probabilities={
                (has_defect, has_storm): rng.uniform(0.03, 0.15) + 0.2 * has_defect + 0.2 * has_storm
                for has_defect, has_storm in product((False, True), repeat=2)
            },
            base_failure_probability=rng.uniform(0.005, 0.02),
            rewards=[rng.uniform(0.5, 1) for _ in range(3)],
            constraint={"node": "fault", "is": state, bound: risk if bound == "max" else 1 - risk, **timing},
        )

    def build_mission(self):
        rules = [
            {"if": {"rush": True, "flaw": has_defect, "storm": has_storm}, "p": probability}
            for (has_defect, has_storm), probability in self.rush_failure_probabilities.items()
        ]
        mission = {
            "horizon": 3,
            "objective": "sum",
            "actions": {"rush": {}},
            "events": {"storm": {"p": self.storm_probability, "seen": "before"}},
            "effects": {
                "flaw": {"initial": self.defect_probability, "seen": "never", "rules": [{"keep": True}]},
                "fault": {"rules": [*rules, {"p": self.base_failure_probability}]},
            },
            "goals": [{"node": "rush", "at": step, "weight": reward} for step, reward in enumerate(self.rewards, 1)],
            "constraints": [self.constraint],
        }
        return Mission.parse(mission)

    def compute_probability(self, history):
        """Return the probability of the observations in `history`, a list of `StepRecord`, given its actions."""
        total = 0
        for has_defect in (False, True):
            probability = compute_bernoulli_mass(self.defect_probability, has_defect)
            for record in history:
                failure_probability = self.base_failure_probability
                if record.is_rushed:
                    failure_probability = self.rush_failure_probabilities[has_defect, record.has_storm]
                probability *= compute_bernoulli_mass(self.storm_probability, record.has_storm)
                probability *= compute_bernoulli_mass(failure_probability, record.has_failure)
            total += probability
        return total

    def evaluate_predicates(self, history):
        """Return whether each predicate of the constraint holds in `history`."""
        if "at" in self.constraint:
            failures = [history[step - 1].has_failure for step in self.constraint["at"]]
        else:
            failures = [any(record.has_failure for record in history)]
        return [has_failure == (self.constraint["is"] == "true") for has_failure in failures]


def compute_bernoulli_mass(probability, outcome):
    return probability if outcome else 1 - probability


def enumerate_runs(mission, settings):
    """Yield the history and the last decision of every run that follows the agent's decisions."""
    store = MemoryStore()
    agent = LocalAgent(store)
    logs = store.get_collection("runs")

    def fork_run(run_id, outcome, report):
        fork_id = f"{run_id}{int(outcome)}"
        logs.append(fork_id, logs.get_version(fork_id), logs.read_entries(run_id))
        decision = agent.observe(fork_id, report)
        assert decision.plan.violated == []
        return fork_id, decision

    def extend_run(run_id, history):
        step = len(history) + 1
        for has_storm in (False, True):
            informed_id, decision = fork_run(run_id, has_storm, Report(step=step, observed={"storm": has_storm}))
            for has_failure in (False, True):
                report = Report(step=step, observed={"fault": has_failure}, done=decision.act)
                completed_id, next_decision = fork_run(informed_id, has_failure, report)
                longer_history = [*history, StepRecord(has_storm, bool(decision.act), has_failure)]
                if next_decision.step:
                    yield from extend_run(completed_id, longer_history)
                else:
                    yield longer_history, next_decision

    yield from extend_run(agent.start_run(mission, settings, "run").id, [])


@pytest.mark.parametrize("policy", ["replan", "open-loop-feedback"])
@pytest.mark.parametrize(
    "seed", [0, 3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, *range(4, 16)))]
)
def test_constraint_holds_over_all_observation_histories(policy, seed):
    model = HazardModel.generate_random(seed)
    runs = list(enumerate_runs(model.build_mission(), Settings(evaluations=50, cores=1, policy=policy)))
    weighted_runs = [(model.compute_probability(history), history, decision) for history, decision in runs]
    assert sum(weight for weight, _, _ in weighted_runs) == approx(1)
    assert any(record.is_rushed for history, _ in runs for record in history)
    for index in range(len(runs[0][1].risk_budgets)):
        probability = sum(weight for weight, history, _ in weighted_runs if model.evaluate_predicates(history)[index])
        allocated = sum(weight * decision.risk_budgets[index].allocated for weight, _, decision in weighted_runs)
        assert model.constraint.get("min", 0) - 1e-9 <= probability <= model.constraint.get("max", 1) + 1e-9
        assert allocated == approx(probability, abs=1e-9)
