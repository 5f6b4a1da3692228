"""The properties of a mission on which dynamic programming relies, apart from its size."""

from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.ongoing.shifting import is_stationary
from stratagem.agent.tabular.joint_actions import has_limits_across_steps
from stratagem.agent.tabular.limits import find_unsupported_feature


def has_later_decision(model: CompiledMission, current_step: int) -> bool:
    """Return whether a step follows `current_step`. At the last one, the open-loop search is optimal."""
    return model.mission.is_ongoing or current_step < model.horizon


def is_additive_decision_process(model: CompiledMission) -> bool:
    """Return whether the mission maximizes a sum over several steps, without priors or limits across steps."""
    objective = model.objective
    is_additive = not (objective.is_conjunctive or objective.criterion.is_per_goal or objective.constraints)
    is_sequential = bool(model.actions.specs) and has_later_decision(model, current_step=1)
    return is_additive and is_sequential and not (has_limits_across_steps(model) or find_unsupported_feature(model))


def serves_all_steps(model: CompiledMission) -> bool:
    """Return whether one precomputation serves all later steps of a run."""
    return not model.mission.is_ongoing or is_stationary(model)
