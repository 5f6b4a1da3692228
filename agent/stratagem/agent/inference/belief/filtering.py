"""A sliding-window Bayes filter for a dynamic Bayesian network with uncertain parameters.

The filter conditions on a *window* of recent steps, and a checkpoint replaces the steps before it. When the window is
full, the filter uses the first of these that is tractable:

1. The exact forward message becomes the next checkpoint (`message_checkpoint`).
2. The window is extended, for as long as exact conditioning on it fits the time limit.
3. If the forward interface is known, rejection sampling gives the checkpoint (`separating_checkpoint`).
4. The belief is projected onto a simpler family, as in assumed-density filtering (`projection`).
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import override

import numpy as np

from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.checkpoint import Checkpoint, Deferral
from stratagem.agent.inference.belief.checkpoint_policy import CheckpointPolicy, compute_size_fraction
from stratagem.agent.inference.belief.completed_rewards import compute_completed_rewards, has_completed_rewards
from stratagem.agent.inference.belief.conditioning import compute_belief
from stratagem.agent.inference.belief.forward_message import IntractableError
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.message_checkpoint import compute_message_checkpoint
from stratagem.agent.inference.belief.particles import Particles
from stratagem.agent.inference.belief.projection import project_belief
from stratagem.agent.inference.belief.separating_checkpoint import compute_separating_checkpoint
from stratagem.agent.inference.sampling.simd import WORD_BITS
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import raise_if_cancelled
from stratagem.agent.runtime.protocols import BeliefUpdater

_PROJECTION_STREAM = 2  # Separates the random numbers of projections from those of decisions.
_REWARD_STREAM = 3
_REWARD_TIME_FRACTION = 0.05  # Of the nominal time limit, for the hidden rewards of a window.
_MAX_REWARD_BUDGET_SECONDS = 1.0  # A longer time limit counts as this one.


@dataclass(frozen=True)
class WindowFilter(BeliefUpdater[History, Belief, Particles]):
    """The filter of one mission. It has no state of its own: the history carries the checkpoints.

    Attributes:
        model: The compiled mission.
        seed: Seeds the projections, so that checkpoints depend only on the history and the settings.
        policy: Decides when a checkpoint is due, and of which kind.
    """

    model: CompiledMission
    seed: int
    policy: CheckpointPolicy = field(default_factory=CheckpointPolicy)

    @override
    def update_belief(self, history: History, budget: ComputeBudget, rng: np.random.Generator) -> Belief | None:
        """Return the posterior given `history`, or None if its evidence is proved impossible.

        The result's `history` has all checkpoints that are due. Extend that one for the next update.

        Raises:
            Cancelled: The request was cancelled.
        """
        while (step := self.policy.find_next_step(self.model, history, budget.nominal_seconds)) is not None:
            raise_if_cancelled()
            checkpoints = tuple(entry for entry in history.checkpoints if isinstance(entry, Checkpoint))
            match self._compute_checkpoint(history.truncate_steps(step), checkpoints, budget):
                case None:
                    return None
                case Deferral() as deferral:
                    history = replace(history, checkpoints=(*checkpoints, deferral))
                case checkpoint:
                    checkpoint = self._add_reward_totals(checkpoint, history.truncate_steps(checkpoint.step), budget)
                    history = replace(history, checkpoints=self.policy.thin_checkpoints((*checkpoints, checkpoint)))
        return compute_belief(self.model, history, rng, budget)

    @override
    def sample_states(self, belief: Belief, count: int, rng: np.random.Generator) -> Particles:
        """Sample `count` equally weighted particles from `belief`, rounded up to a multiple of 64."""
        return belief.sample_particles(-(-count // WORD_BITS), rng)

    def _compute_checkpoint(
        self, window: History, checkpoints: tuple[Checkpoint, ...], budget: ComputeBudget
    ) -> Checkpoint | Deferral | None:
        """Return the next entry, usually at the last completed step of `window`; None if the evidence is impossible."""
        step = window.last_completed_step
        seconds = budget.nominal_seconds
        size_fraction = compute_size_fraction(seconds)
        # If the last checkpoint needed rejection sampling, an attempt at the exact message would probably be wasted.
        was_sampled = window.checkpoint is not None and window.checkpoint.sampling_error is not None
        if was_sampled and (checkpoint := compute_separating_checkpoint(self.model, window, self._create_rng(step))):
            return checkpoint
        if not window.is_projected:
            if self.policy.should_try_exact_message(self.model, window, seconds):
                with suppress(IntractableError):
                    return compute_message_checkpoint(self.model, window, size_fraction=size_fraction)
            if self.policy.can_extend_window(self.model, window, seconds):
                return Deferral(step)
            if size_fraction < 1 and window.checkpoints and isinstance(window.checkpoints[-1], Deferral):
                # The window was still cheap at that step, and may be far too wide now.
                step = window.checkpoints[-1].step
                window = window.truncate_steps(step)
        rng = self._create_rng(step)
        if not was_sampled and (checkpoint := compute_separating_checkpoint(self.model, window, rng)):
            return checkpoint
        window = replace(window, checkpoints=self.policy.select_projection_base(self.model, checkpoints, step, seconds))
        belief = compute_belief(self.model, window, rng, budget, for_checkpoint=True)
        return project_belief(belief, seconds, rng, size_fraction=size_fraction) if belief else None

    def _create_rng(self, step: int) -> np.random.Generator:
        """Return the generator for an approximate checkpoint at `step`."""
        return np.random.default_rng([self.seed, step, _PROJECTION_STREAM])

    def _add_reward_totals(self, checkpoint: Checkpoint, window: History, budget: ComputeBudget) -> Checkpoint:
        """Return `checkpoint` with the rewards up to the end of `window`, unless no decision would report them."""
        if checkpoint.reward_totals or not has_completed_rewards(self.model):
            return checkpoint
        rng = np.random.default_rng([self.seed, checkpoint.step, _REWARD_STREAM])
        belief = compute_belief(self.model, window, rng, budget, for_checkpoint=True)
        assert belief is not None  # The checkpoint exists, so no proof against the evidence does.
        seconds = min(budget.nominal_seconds, _MAX_REWARD_BUDGET_SECONDS) * _REWARD_TIME_FRACTION
        return replace(checkpoint, reward_totals=compute_completed_rewards(belief, seconds, rng))
