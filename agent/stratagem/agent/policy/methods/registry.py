"""The solution methods of `solve`, and the order in which it tries them."""

from stratagem.agent.execution.planners.method_order import OptimizingMethod, order_optimizing_methods
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.policy.interface import SavedPolicy
from stratagem.agent.policy.methods.belief_tree import BeliefTreePolicy
from stratagem.agent.policy.methods.decision_list import DecisionListPolicy
from stratagem.agent.policy.methods.decomposition import DecompositionPolicy
from stratagem.agent.policy.methods.dynamic_programming import StateValuePolicy
from stratagem.agent.policy.methods.factored_values import FactoredValuePolicy
from stratagem.agent.policy.methods.open_loop import OpenLoopPolicy
from stratagem.agent.policy.methods.point_based import AlphaVectorPolicy
from stratagem.agent.policy.methods.value_function import ValueFunctionPolicy

type PolicyTypes = tuple[type[SavedPolicy], ...]

TABULAR_METHODS: PolicyTypes = (FactoredValuePolicy, StateValuePolicy, AlphaVectorPolicy)
"""The methods that enumerate the states. Only they and the open-loop plan serve a mission on the tabular engine."""

COMPETING_METHODS: PolicyTypes = (
    DecompositionPolicy,
    ValueFunctionPolicy,
    DecisionListPolicy,
)
"""The approximate methods, among which simulation decides."""

_POLICY_TYPES_BY_OPTIMIZING_METHOD: dict[OptimizingMethod, PolicyTypes] = {
    OptimizingMethod.DYNAMIC_PROGRAMMING: TABULAR_METHODS,
    OptimizingMethod.BELIEF_TREE: (BeliefTreePolicy,),
}
_ALL_METHODS: PolicyTypes = (*TABULAR_METHODS, BeliefTreePolicy, *COMPETING_METHODS, OpenLoopPolicy)
POLICY_TYPE_BY_METHOD = {policy_type.method: policy_type for policy_type in _ALL_METHODS}


def list_optimizing_methods(model: CompiledMission) -> PolicyTypes:
    """Return the methods that converge to the optimum. The first that fits the mission is used."""
    methods = order_optimizing_methods(model)
    return tuple(policy_type for method in methods for policy_type in _POLICY_TYPES_BY_OPTIMIZING_METHOD[method])


def serves_tabular_engine(policy: SavedPolicy) -> bool:
    """Return whether a run on the tabular engine can use `policy`."""
    return isinstance(policy, (*TABULAR_METHODS, OpenLoopPolicy))
