"""The belief state: the joint posterior over the hidden states and the parameters, given a history.

The posterior is implicit. A `Belief` holds the pruned graph of the filter's window with its evidence, and an importance
proposal for the parameters. Each query runs inference on that graph, or on one that it prunes for itself.
A parameter is identified by its *offset*, its first column in `CompiledMission.parameters`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from stratagem.agent.inference.belief import parameter_posteriors, particles
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.preconditions import find_inapplicable_steps
from stratagem.agent.inference.belief.summary import BeliefSummary, summarize_belief
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.pruning import prune_network
from stratagem.agent.model.action_set import InapplicableSteps
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.distributions import ParameterDistribution
from stratagem.agent.runtime.arrays import States


@dataclass(frozen=True)
class Belief:
    """The posterior given `history`. `conditioning.compute_belief` and the filter construct it.

    Attributes:
        model: The compiled mission.
        history: The evidence, with the filter's checkpoints.
        history_engine: The engine for the evidence up to the current step, with undecided actions as chance variables.
        inapplicable_steps: By action, the steps at which its precondition is proved false. It is empty until
            `mark_inapplicable_steps` is called.
    """

    model: CompiledMission
    history: History
    history_engine: InferenceEngine
    inapplicable_steps: InapplicableSteps = field(default_factory=dict)

    @property
    def is_approximate(self) -> bool:
        """Whether a checkpoint has discarded dependencies, so that inference on this belief is biased."""
        return self.history.has_approximate_states or self.approximation_error > 0

    @property
    def approximation_error(self) -> float:
        """The estimated error of a probability due to the discarded dependencies; 0 unless `is_approximate`."""
        checkpoint = self.history.checkpoint
        return max(checkpoint.state_error, checkpoint.goal_error) if checkpoint else 0.0

    @property
    def conjugate_posteriors(self) -> dict[int, ParameterDistribution]:
        """By offset, each persistent parameter's posterior without the window's evidence that has hidden causes."""
        return parameter_posteriors.get_conjugate_posteriors(self.history_engine.pruned)

    def build_engine(self, plan_matrix: States, query_variables: Iterable[int]) -> InferenceEngine:
        """Return an engine for queries about `query_variables` under `plan_matrix`; see `prune_network`."""
        pruned = prune_network(self.model, self.history, plan_matrix, query_variables)
        return InferenceEngine(pruned, self.history_engine.proposal)

    def compute_summary(self, seconds: float, rng: np.random.Generator) -> BeliefSummary:
        """Return the marginals at the last completed step and the parameters' moments, in about `seconds`."""
        return summarize_belief(self.history_engine, self.history, seconds, rng)

    def compute_parameter_posteriors(
        self, seconds: float, rng: np.random.Generator
    ) -> dict[int, ParameterDistribution]:
        """Return each persistent parameter's posterior in the family of its prior, by offset, in about `seconds`."""
        return parameter_posteriors.fit_posteriors(self.history_engine, self.history, seconds, rng)

    def mark_inapplicable_steps(self, seconds: float, rng: np.random.Generator) -> Belief:
        """Return this belief with `inapplicable_steps` filled in, using exact inference if it fits in `seconds`."""
        inapplicable_steps = find_inapplicable_steps(self.history_engine, self.history, seconds, rng)
        return replace(self, inapplicable_steps=inapplicable_steps)

    def sample_particle(self, rng: np.random.Generator) -> particles.Particle:
        """Sample all parameters and the hidden ancestors of the evidence once, as the ground truth of a simulation."""
        return particles.sample_particle(self.history_engine, rng)

    def sample_particles(self, word_count: int, rng: np.random.Generator) -> particles.Particles:
        """Sample `word_count` words of 64 equally weighted particles, as the initial states of rollouts."""
        return particles.sample_particles(self.history_engine, word_count, rng)
