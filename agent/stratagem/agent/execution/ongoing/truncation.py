"""The truncation of an ongoing mission's infinite return to a finite number of steps."""

from math import ceil, log
from sys import float_info

from stratagem.agent.inference.reward_statistics import compute_truncation_bounds
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.schema.size_limits import MAX_HORIZON


def count_effective_steps(discount: float, tail_weight: float) -> int:
    """Return the number of steps after which the discount factor is below `tail_weight`, at most `MAX_HORIZON`."""
    return min(ceil(log(tail_weight) / log(discount)), MAX_HORIZON)


def bound_omitted_return(model: CompiledMission, step_count: int) -> list[float]:
    """Return a lower and an upper bound on the discounted return of an ongoing mission after `step_count` steps."""
    discount = model.mission.discount
    scale = discount**step_count / max(discount**model.horizon, float_info.min)
    return [scale * bound for bound in compute_truncation_bounds(model, model.objective)]
