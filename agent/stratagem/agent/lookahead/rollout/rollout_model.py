"""The part of the rollouts' set-up that depends only on the mission. It is computed when the mission is loaded."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from stratagem.agent.lookahead.policies.gradient_initialization import initialize_rules
from stratagem.agent.lookahead.policies.threshold_rules import build_base_stock_policies
from stratagem.agent.lookahead.rollout.bernoulli_pool import BernoulliPool
from stratagem.agent.lookahead.rollout.diagram_compiler import ProgramSizeError
from stratagem.agent.lookahead.rollout.step_program import CompiledDynamics
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.constraint_counters import fits_counter_limit

# Size limits, above which the step programs or the rule initialization would take too much memory.
_MAX_NETWORK_SIZE = 250_000  # Diagram nodes plus probabilities.
_MAX_BRANCH_COUNT = 1_000_000  # Of all decision nodes.
_MAX_UNROLLED_DIAGRAM_SIZE = 8_000_000  # Diagram nodes over all steps.
_MAX_ACTION_TABLE_SIZE = (
    8_000_000  # Action states, times the greater of the horizon and those of all events and effects.
)
_MAX_REWARD_ENTRY_COUNT = 4_000_000  # The nonzero rewards of all states and steps.
_OBJECT_OVERHEAD_BYTES = 20_000


class RolloutModel:
    """The precomputation for one mission. Use `get_rollout_model` to share it.

    Attributes:
        dynamics: The step programs.
        bernoulli_pool: The source of their random masks.
        rule_initialization: The initial guards for the policy search.
        base_stock_policies: Its initial rules for integer actions.

    Raises:
        ProgramSizeError: The step programs would be too large.
    """

    def __init__(self, model: CompiledMission) -> None:
        self.dynamics = CompiledDynamics(model)
        self.bernoulli_pool = BernoulliPool(model.network, self.dynamics.leaf_states)
        self.rule_initialization = initialize_rules(model, self.dynamics, self.bernoulli_pool.mean_probabilities)
        self.base_stock_policies = build_base_stock_policies(
            model, self.dynamics.features.ordinal_features, self.rule_initialization.ordinal_correlations
        )

    @cached_property
    def byte_count(self) -> int:
        """The approximate memory use, including the Bernoulli masks that the first rollouts cache."""
        dynamics = self.dynamics
        tables = (dynamics.programs, dynamics.reward_terms, dynamics.legality_checks, self.rule_initialization)
        arrays: Iterable[Any] = chain(*tables, self.base_stock_policies)
        return _OBJECT_OVERHEAD_BYTES + sum(int(array.nbytes) for array in arrays) + self.bernoulli_pool.byte_count


_rollout_model_by_digest: WeakValueDictionary[str, RolloutModel] = WeakValueDictionary()


@lru_cache(maxsize=32)
def get_rollout_model(model: CompiledMission) -> RolloutModel:
    """Return the precomputation for `model`. It is built again only if it is neither recent nor referenced by a run."""
    rollout_model = _rollout_model_by_digest.get(model.digest)
    if rollout_model is None:
        rollout_model = RolloutModel(model)
        _rollout_model_by_digest[model.digest] = rollout_model
    return rollout_model


@lru_cache(maxsize=32)
def supports_lookahead(model: CompiledMission) -> bool:
    """Return whether the mission has an action and an observable node, and its `RolloutModel` fits in memory."""
    if not _has_moderate_size(model):
        return False
    try:
        get_rollout_model(model)
    except ProgramSizeError:
        return False
    return True


def _has_moderate_size(model: CompiledMission) -> bool:
    """Return whether the mission passes the tests of `supports_lookahead` that need no compilation."""
    factors = model.objective.rewards.factors
    reward_entry_count = sum(len(factor.steps) * int(np.count_nonzero(factor.values)) for factor in factors)
    network = model.network
    action_count = len(model.actions.specs)
    action_state_count = int(network.state_counts[:action_count].sum())
    action_table_size = action_state_count * max(model.horizon, model.total_state_count)
    return (
        action_count > 0
        and any(model.nodes[node].observability != "never" for node in model.chance_nodes.values())
        and len(network.parent_distances) + len(network.probabilities) <= _MAX_NETWORK_SIZE
        and len(network.branches) <= _MAX_BRANCH_COUNT
        and model.unrolled_diagram_size <= _MAX_UNROLLED_DIAGRAM_SIZE
        and action_table_size <= _MAX_ACTION_TABLE_SIZE
        and reward_entry_count <= _MAX_REWARD_ENTRY_COUNT
        and fits_counter_limit(model.actions)
    )
