"""Records the decisions of a solved policy in simulated runs, as training data for `imitation`.

The policy is used only through a run, so every solution method can be imitated.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from stratagem.agent.execution.run_service import RunService
from stratagem.agent.lookahead.mission_simulator import MissionSimulator
from stratagem.agent.policy.loading import LoadedPolicy
from stratagem.agent.policy.rules.language import Command
from stratagem.agent.policy.rules.vocabulary import Vocabulary
from stratagem.agent.requests import Report, Settings
from stratagem.agent.responses import Decision
from stratagem.agent.runtime.arrays import Bools, Floats, States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import CancellationToken
from stratagem.agent.storage import MemoryStore

_DECISION_SECONDS = 0.002  # Too short to improve on the policy.
_EVALUATIONS_PER_DECISION = 20  # What a decision is charged under an evaluation limit.
_MAX_DECISION_COUNT = 2000
_MAX_UNCHANGED_STEP_COUNT = 5  # A run whose belief stays the same for this long has probably nothing more to show.


class Demonstrations(NamedTuple):
    """The decisions of a policy.

    Attributes:
        values: [decision, quantity] the value of each of the vocabulary's quantities.
        is_started: [decision, command] whether the policy started each of the vocabulary's commands.
    """

    values: Floats
    is_started: Bools


class DemonstrationRecorder:
    """Simulates runs that follow the policy `teacher`."""

    def __init__(self, teacher: LoadedPolicy, vocabulary: Vocabulary, rng: np.random.Generator) -> None:
        self._teacher = teacher
        self._model = teacher.model
        self._vocabulary = vocabulary
        self._rng = rng
        self._simulator = MissionSimulator(self._model)
        self._runs = RunService(MemoryStore())
        # The inputs of the quantities: the step, and the probability of each (name, lag, state).
        self._column_by_state: dict[tuple[str, int, str], int] = {}
        entries = [(index, 0, 1.0) for index, quantity in enumerate(vocabulary.quantities) if not quantity]
        for index, quantity in enumerate(vocabulary.quantities):
            for name, lag, weights in quantity:
                states = self._model.nodes[self._model.chance_nodes[name]].states
                for state in np.flatnonzero(weights).tolist():
                    column = self._column_by_state.setdefault(
                        (name, lag, states[state]), len(self._column_by_state) + 1
                    )
                    entries.append((index, column, weights[state]))
        rows, columns, coefficients = np.array(entries).reshape(-1, 3).T
        shape = (len(vocabulary.quantities), len(self._column_by_state) + 1)
        self._coefficients = csr_array((coefficients, (rows.astype(np.int64), columns.astype(np.int64))), shape=shape)

    def record_decisions(self, budget: ComputeBudget) -> Demonstrations:
        """Return the decisions of as many runs as `budget` allows. The last run may be incomplete."""
        values: list[Floats] = []
        is_started: list[list[bool]] = []
        while len(values) < _MAX_DECISION_COUNT and not budget.is_exhausted:
            run_values, executed_actions = self._simulate_run(budget)
            values += run_values
            is_started += [self._find_starts(executed_actions, step) for step in range(1, len(run_values) + 1)]
        return Demonstrations(
            np.array(values).reshape(len(values), len(self._vocabulary.quantities)),
            np.array(is_started, np.bool_).reshape(len(values), len(self._vocabulary.commands)),
        )

    def _simulate_run(self, budget: ComputeBudget) -> tuple[list[Floats], States]:
        """Return the quantities' values at each decision of one run, and its executed actions [step, action]."""
        model = self._model
        token = CancellationToken()
        settings = Settings(seconds=_DECISION_SECONDS, cores=1) if budget.is_timed else Settings(evaluations=1, cores=1)
        run = self._runs.start_run(model, settings, None, token, self._teacher)
        decision = run.decision
        (state,) = self._simulator.sample_initial_states(1, self._rng)
        values = []
        budget.record_evaluations(_EVALUATIONS_PER_DECISION)
        unchanged_count = 0
        while decision.step and unchanged_count < _MAX_UNCHANGED_STEP_COUNT:
            if self._simulator.has_ended(state) or budget.is_exhausted:
                break
            step = state.step
            early_observations = self._simulator.get_early_observations(state)
            if early_observations:
                decision = self._runs.submit_event(run.id, Report(step=step, observed=early_observations), token)
            values.append(self._compute_quantities(step, decision, early_observations))
            commands = model.actions.parse_executed_actions(state.executed_actions, step, decision.act, ())
            transition = self._simulator.sample_transition([state], commands[None].astype(np.int64), self._rng)
            (state,) = transition.states
            done = model.actions.serialize_plan(state.executed_actions[step - 1 : step + 1])[0]
            report = Report(step=step, observed=transition.observations[0].after_action, done=done)
            previous_belief = decision.belief
            decision = self._runs.submit_event(run.id, report, token)
            unchanged_count = unchanged_count + 1 if decision.belief == previous_belief else 0
            budget.record_evaluations(_EVALUATIONS_PER_DECISION)
        self._runs.delete_run(run.id, None)
        return values, state.executed_actions

    def _compute_quantities(self, step: int, decision: Decision, early_observations: dict[str, str]) -> Floats:
        """Return the values [quantity]. A hidden node of the current step has no marginal, and counts as 0."""
        probabilities = [
            decision.belief[name].get(state, 0.0) if lag else float(early_observations.get(name) == state)
            for name, lag, state in self._column_by_state
        ]
        values: Floats = self._coefficients @ np.array([step, *probabilities])
        return values

    def _find_starts(self, executed_actions: States, step: int) -> list[bool]:
        """Return for each command whether `executed_actions` [step, action] begins it at `step`."""

        def is_started(command: Command) -> bool:
            choices = executed_actions[:, self._model.actions.index_by_name[command.name]]
            is_same_schedule = not command.steps or (
                command.steps[0] == step and command.steps == tuple(np.flatnonzero(choices).tolist())
            )
            return is_same_schedule and choices.item(step) == command.choice

        return list(map(is_started, self._vocabulary.commands))
