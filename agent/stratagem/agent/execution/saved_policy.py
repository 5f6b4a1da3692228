"""A run that starts from a policy file: the test for whether the policy covers a decision, and its planner.

A policy does not cover a mission that an amendment has changed, a step at or before a pin or a ban, parameters whose
posterior is far from the prior that it was optimized for, or a history that its method does not represent.
"""

from stratagem.agent.execution.ongoing.sliding_timeline import SlidingTimeline
from stratagem.agent.execution.planners.interface import Planner, PlannerInput, PlannerOutput, WarmStart
from stratagem.agent.execution.planners.lookahead_base import DecisionContext
from stratagem.agent.execution.timeline import Timeline
from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.policy.interface import SavedPolicy
from stratagem.agent.policy.loading import LoadedPolicy
from stratagem.agent.policy.methods.registry import serves_tabular_engine
from stratagem.agent.requests import Settings
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.routing import is_tabular

_REFIT_Z_SCORE = 2.0  # The distance of a posterior mean from the prior mean, in standard deviations of the prior.


def find_mission_policy(loaded: LoadedPolicy | None, timeline: Timeline, settings: Settings) -> SavedPolicy | None:
    """Return a run's policy if it has one, its mission is still that of `timeline`, and its engine can use it."""
    if loaded is None:
        return None
    source = timeline.model
    if isinstance(timeline, SlidingTimeline):
        frame_mission = timeline.frames[-1].mission
        if frame_mission.forecasts or frame_mission.previous_source:
            return None
        source = frame_mission.window.source
    if source.digest != loaded.model.digest:
        return None
    is_usable = serves_tabular_engine(loaded.policy) or not is_tabular(timeline.model, "run", settings)
    return loaded.policy if is_usable else None


def find_covering_policy(loaded: LoadedPolicy | None, timeline: Timeline, settings: Settings) -> SavedPolicy | None:
    """Return the result of `find_mission_policy`, unless the history rules it out for the current step."""
    policy = find_mission_policy(loaded, timeline, settings)
    history = timeline.history
    if policy is None or history.last_completed_step >= timeline.model.horizon:
        return None
    overridden_steps = (step for step, *_ in (*history.pinned_choices, *history.forbidden_choices))
    has_override = any(step > history.last_completed_step for step in overridden_steps)
    return policy if not has_override and policy.covers_history(history) else None


class SavedPolicyPlanner:
    """The `OnlinePlanner` of one decision of a run with a policy file.

    Args:
        policy: The result of `find_covering_policy`.
        fallback: The planner for a decision that the policy does not cover.

    Attributes:
        fallback: The argument of that name.
        has_used_policy: Whether the policy made the latest decision.
    """

    def __init__(self, policy: SavedPolicy, fallback: Planner) -> None:
        self._policy = policy
        self.fallback = fallback
        self.has_used_policy = False

    def select_action(self, planner_input: PlannerInput, budget: ComputeBudget, warm_start: WarmStart) -> PlannerOutput:
        """Let the policy decide if it can, and otherwise the fallback."""
        belief = planner_input.belief
        output = None
        if self._policy.is_bayes_adaptive or not _has_refitted_parameter(belief):
            output = self._policy.select_action(DecisionContext(planner_input, budget, warm_start))
        self.has_used_policy = output is not None
        return output or self.fallback.select_action(planner_input, budget, warm_start)


def _has_refitted_parameter(belief: Belief) -> bool:
    """Return whether the evidence has moved a parameter's mean to a value that its prior makes improbable."""
    for offset, posterior in belief.conjugate_posteriors.items():
        prior = belief.model.parameters[offset].prior.moments
        labels = zip(posterior.moments.means, prior.means, prior.stds, strict=True)
        if any(abs(mean - prior_mean) > _REFIT_Z_SCORE * prior_std > 0 for mean, prior_mean, prior_std in labels):
            return True
    return False
