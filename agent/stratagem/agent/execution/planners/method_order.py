"""The order in which a run and `solve` try the methods that converge to the optimum."""

from enum import Enum, auto

from stratagem.agent.execution.planners.dynamic_programming import is_preferred
from stratagem.agent.model.compiled_mission import CompiledMission


class OptimizingMethod(Enum):
    """A family of methods that enumerates the states or the beliefs."""

    DYNAMIC_PROGRAMMING = auto()
    BELIEF_TREE = auto()


def order_optimizing_methods(model: CompiledMission) -> tuple[OptimizingMethod, ...]:
    """Return all methods. The first that fits the mission is used."""
    if is_preferred(model):
        return (OptimizingMethod.DYNAMIC_PROGRAMMING, OptimizingMethod.BELIEF_TREE)
    return (OptimizingMethod.BELIEF_TREE, OptimizingMethod.DYNAMIC_PROGRAMMING)
