"""The interfaces between a POMDP's generative model, its belief filter and an online planner.

The protocols are generic in the representation of states, beliefs and results, so they depend on no model class.
Callers dispatch on them once per step or per decision, never inside a kernel. Randomness is always an argument.

| protocol | implementations |
|---|---|
| `Simulator` | `lookahead.mission_simulator.MissionSimulator` |
| `BeliefUpdater` | `inference.belief.filtering.WindowFilter` |
| `OnlinePlanner` | the planners in `execution.planners` |
"""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from stratagem.agent.runtime.arrays import Bools, Floats, Ints
    from stratagem.agent.runtime.budget import ComputeBudget


class Transition[StateBatch, ObservationBatch](NamedTuple):
    """The result of one step for a batch of states.

    Attributes:
        states: The successor states, in the order of the input.
        observations: For each state, what becomes observable between the action and the next decision.
        rewards: [state] the step's reward net of action costs. An episode's rewards sum to its return.
        is_terminated: [state] whether the episode has ended.
    """

    states: StateBatch
    observations: ObservationBatch
    rewards: Floats
    is_terminated: Bools


class Simulator[StateBatch, ObservationBatch](Protocol):
    """A generative model of a POMDP that operates on batches of states. A state includes its time step.

    An action is a vector with one choice for each action variable, where choice 0 is the no-op.
    No method modifies the states that it receives, so a planner can branch from a state repeatedly.
    """

    def sample_initial_states(self, count: int, rng: np.random.Generator) -> StateBatch:
        """Sample `count` independent states from the initial distribution."""

    def get_legal_actions(self, states: StateBatch) -> Bools:
        """Return the mask [state, action variable, choice] of the choices that are legal in each state.

        Each entry refers to that choice alone. Choices that share a resource may still exclude each other.
        """

    def sample_transition(
        self, states: StateBatch, actions: Ints, rng: np.random.Generator
    ) -> Transition[StateBatch, ObservationBatch]:
        """Apply `actions` [state, action variable] and sample one successor of each state."""


class BeliefUpdater[History, Belief, StateBatch](Protocol):
    """A Bayes filter.

    The input is a history, not only the last action and observation, because a report can correct an earlier step.
    A history carries the filter's checkpoints, so an update processes only the steps after the last valid one.
    """

    def update_belief(self, history: History, budget: ComputeBudget, rng: np.random.Generator) -> Belief | None:
        """Return the posterior given the actions and observations in `history`, or None if they are impossible."""

    def sample_states(self, belief: Belief, count: int, rng: np.random.Generator) -> StateBatch:
        """Sample `count` equally weighted states from `belief`."""


class OnlinePlanner[PlannerInput, WarmStart, PlannerOutput](Protocol):
    """An anytime algorithm that selects the current step's action.

    One instance serves many runs and threads, so state that lasts between decisions belongs in the warm start.
    """

    def select_action(self, planner_input: PlannerInput, budget: ComputeBudget, warm_start: WarmStart) -> PlannerOutput:
        """Select the action for the current step.

        Args:
            planner_input: The belief, with the objective and the random generator of this decision.
            budget: The limits on time and evaluations. The planner returns its best action when they are reached.
            warm_start: What the previous decision of the run left for reuse. It only saves work, and may be empty.

        Returns:
            The action, with its supporting estimates and the warm start for the next decision.
        """
