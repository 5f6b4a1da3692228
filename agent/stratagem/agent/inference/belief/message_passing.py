"""Advances a forward message over a window of steps, by bucket elimination (Dechter, 1999) in log space.

Eliminating a variable leaves its posterior given the variables that are eliminated later. Those of the retained
variables form the new message, and those of past goals its smoother. Two reductions come first: barren variables keep
their conditionals unchanged, and deterministic copies of a variable are replaced by that variable. Where
the message may hold nothing but the interface, that variable is replaced by its copy instead.
"""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.conditional_tables import build_tables, concatenate_tables
from stratagem.agent.inference.belief.family_factors import FamilyFactors
from stratagem.agent.inference.belief.forward_message import (
    MAX_GRID_POINTS,
    MAX_TABLE_ENTRIES,
    ForwardMessage,
    IntractableError,
    propagate_supports,
)
from stratagem.agent.inference.belief.log_factors import (
    Factor,
    Scope,
    Substitution,
    divide_by_marginal,
    merge_scopes,
    multiply_factors,
    substitute_variable,
    sum_out_last,
)
from stratagem.agent.inference.belief.message_ordering import choose_order
from stratagem.agent.inference.parameters.grids import Grids
from stratagem.agent.runtime.arrays import Bools
from stratagem.agent.runtime.cancellation import raise_if_cancelled

MAX_GRID_VALUES = 2**22  # Table entries times grid points, in an entire message.
_MAX_SUBSTITUTION_ENTRIES = 64


class MessageTargets(NamedTuple):
    """The variables whose joint posterior a message must give, where they are hidden.

    Attributes:
        interface: The forward interface: the variables that are parents of later steps.
        current: The named chance variables of the last step.
        smoothed: The variables of goals and constraints.
        allows_latents: Whether the message may hold further variables, where that makes it smaller.
        size_fraction: The fraction of the size limits that it may use.
    """

    interface: Collection[int]
    current: Collection[int]
    smoothed: Collection[int]
    allows_latents: bool = True
    size_fraction: float = 1.0


class _AncestralSplit(NamedTuple):
    """A partition of conditionals, each part with parents first."""

    ancestors: list[Factor]  # Of some variables, including those themselves.
    others: list[Factor]
    closure: set[int]  # Those variables, with every member of the scopes of `ancestors`.


def advance_message(
    previous: ForwardMessage, families: FamilyFactors, targets: MessageTargets, node_count: int
) -> ForwardMessage | None:
    """Return the message after a window of steps, or None if the window's evidence has probability 0.

    Args:
        previous: The message before the window.
        families: The factors of the window.
        targets: The variables to keep.
        node_count: The number of network variables in one step.

    Raises:
        IntractableError: The message exceeds a size limit.
    """
    likelihoods = [*previous.joint_weights, *families.likelihoods]
    relevant_variables = {*targets.interface, *merge_scopes(likelihood.scope for likelihood in likelihoods)}
    relevant, barren, _ = _split_ancestors([*previous.conditionals, *families.conditionals], relevant_variables)
    deterministic: list[Factor] = []
    if targets.allows_latents:
        factors, deterministic = _substitute_static_variables(relevant, likelihoods, node_count)
    else:
        factors = _substitute_copied_variables(relevant, likelihoods, set(targets.interface), previous.supports)

    # The conditionals that evidence does not change are kept as they are, so their parents must be retained too.
    unchanged = _split_ancestors([*deterministic, *barren], {*targets.interface, *targets.current})
    axis_lengths = {member: length for factor in factors for member, length in factor.axis_lengths.items()}
    required = {member for member in unchanged.closure if member >= 0 and member in axis_lengths}
    scopes = [factor.scope for factor in factors]
    order = choose_order(scopes, axis_lengths, required, node_count, targets.allows_latents, targets.size_fraction)
    posteriors, parameter_factors = _eliminate_buckets(factors, order.eliminated + order.retained)
    retained_count = len(order.retained)
    conditionals = posteriors[:retained_count] + unchanged.ancestors

    smoothed_variables = {*targets.smoothed, *previous.smoother_parents}
    backward_kernels, _, smoother_closure = _split_ancestors(
        posteriors[retained_count:] + unchanged.others, smoothed_variables
    )
    smoother = concatenate_tables([*map(build_tables, backward_kernels), previous.smoother])
    table_scopes = [*smoother.grid_values, *(conditional.parameter_axes for conditional in conditionals)]
    joint_weights = _combine_weights(parameter_factors, table_scopes, families.grids)
    if joint_weights is None:
        return None
    supports = propagate_supports(conditionals, {})
    smoother_supports = propagate_supports(backward_kernels, supports)
    message = ForwardMessage(
        conditionals=conditionals,
        grids=families.grids,
        joint_weights=joint_weights,
        smoother=smoother,
        smoother_support=np.concatenate([*smoother_supports.values(), previous.smoother_support]),
        smoother_parents=frozenset(smoother_closure.intersection(supports)),
        smoother_error=previous.smoother_error,
    )
    return _limit_grid_values(message, targets.size_fraction)


def _split_ancestors(conditionals: Sequence[Factor], variables: set[int]) -> _AncestralSplit:
    """Separate the `conditionals`, which have parents first, of `variables` and their ancestors from the others."""
    closure = set(variables)
    ancestors = []
    others = []
    for conditional in reversed(conditionals):
        if conditional.child in closure:
            closure.update(conditional.scope)
            ancestors.append(conditional)
        else:
            others.append(conditional)
    return _AncestralSplit(ancestors[::-1], others[::-1], closure)


def _substitute_static_variables(
    conditionals: Sequence[Factor], likelihoods: Sequence[Factor], node_count: int
) -> tuple[list[Factor], list[Factor]]:
    """Replace deterministic functions of one variable, or of persistent variables, by their arguments.

    A cause that is copied from step to step thereby becomes one variable. Otherwise its copies would form a clique.

    Returns:
        The remaining factors, and the conditionals of the replaced variables.
    """
    substitutions: dict[int, Substitution] = {}
    persistent: set[int] = set()  # The variables that have a replaced copy at a later step.
    factors = []
    deterministic = []
    for original in conditionals:
        conditional = _apply_substitutions(original, substitutions)
        if not _is_substitutable(conditional, persistent):
            factors.append(conditional)
            continue
        parents = conditional.scope[:-1]
        substitutions[conditional.child] = Substitution(parents, conditional.log_values.argmax(axis=-1))
        deterministic.append(conditional)
        step = conditional.child // node_count
        persistent.update(parent for parent in parents if parent // node_count < step)
    factors += [_apply_substitutions(likelihood, substitutions) for likelihood in likelihoods]
    return factors, deterministic


def _substitute_copied_variables(
    conditionals: Sequence[Factor], likelihoods: Sequence[Factor], interface: set[int], supports: Mapping[int, Bools]
) -> list[Factor]:
    """Return the factors with each variable of `supports` replaced by a one-to-one function of it in `interface`.

    A persistent common cause thereby moves to the last step. Eliminating it instead would connect all its children.
    """
    substitutions: dict[int, Substitution] = {}
    factors = list(likelihoods)
    for conditional in conditionals:
        parent = conditional.scope[0]
        is_candidate = conditional.scope == (parent, conditional.child) and conditional.child in interface
        if not is_candidate or parent not in supports or parent in substitutions:
            factors.append(conditional)
            continue
        parent_states, child_states = np.nonzero((conditional.log_values > -np.inf) & supports[parent][:, None])
        if not len(parent_states) == len(set(parent_states.tolist())) == len(set(child_states.tolist())):
            factors.append(conditional)
            continue
        child_state_count = conditional.log_values.shape[-1]
        inverse = np.zeros(child_state_count, np.int64)
        inverse[child_states] = parent_states
        substitutions[parent] = Substitution((conditional.child,), inverse)
        is_in_image = np.isin(np.arange(child_state_count), child_states)
        factors.append(Factor((conditional.child,), np.where(is_in_image, 0.0, -np.inf)))
    return [_apply_substitutions(factor, substitutions) for factor in factors]


def _apply_substitutions(factor: Factor, substitutions: dict[int, Substitution]) -> Factor:
    """Return `factor` without the variables of `substitutions`."""
    for variable in [member for member in factor.scope if member in substitutions]:
        if factor.log_values.size * substitutions[variable].states.size > MAX_TABLE_ENTRIES:
            raise IntractableError
        factor = substitute_variable(factor, variable, substitutions[variable])
    return factor


def _is_substitutable(conditional: Factor, persistent: set[int]) -> bool:
    """Return whether `conditional` is a deterministic function of one variable, or of a few `persistent` ones."""
    parents = conditional.scope[:-1]
    log_values = conditional.log_values
    configuration_count = prod(log_values.shape[:-1])
    has_single_parent = len(parents) == 1 and parents[0] >= 0
    is_static = bool(parents) and persistent.issuperset(parents) and configuration_count <= _MAX_SUBSTITUTION_ENTRIES
    if not (has_single_parent or is_static):
        return False
    return bool(np.count_nonzero(log_values > -np.inf) == configuration_count)


def _eliminate_buckets(factors: Sequence[Factor], order: Sequence[int]) -> tuple[list[Factor], list[Factor]]:
    """Eliminate all variables of `factors` in `order`.

    Returns:
        The posterior of each variable given those that are later in `order`, in reverse order so that parents come
        first; and the remaining factors, which depend only on parameters.
    """
    positions = {variable: position for position, variable in enumerate(order)}
    buckets: list[list[Factor]] = [[] for _ in range(len(order) + 1)]  # The last is for factors without variables.

    def add_to_bucket(factor: Factor) -> None:
        buckets[min((positions[member] for member in factor.scope if member >= 0), default=len(order))].append(factor)

    for factor in factors:
        add_to_bucket(factor)
    posteriors = []
    for variable, bucket in zip(order, buckets, strict=False):
        raise_if_cancelled()
        parents = [member for member in merge_scopes(factor.scope for factor in bucket) if member != variable]
        joint = multiply_factors(bucket, (*parents, variable))
        marginal = sum_out_last(joint)
        posteriors.append(divide_by_marginal(joint, marginal))
        add_to_bucket(marginal)
    return posteriors[::-1], buckets[-1]


def _combine_weights(factors: Sequence[Factor], table_scopes: Sequence[Scope], grids: Grids) -> list[Factor] | None:
    """Multiply the `factors` over parameter axes into normalized weights for each group of axes.

    Axes form a group if they are connected by the scopes of `factors` or by `table_scopes`.

    Returns:
        None if all weights of a group are 0, so that the evidence is impossible.
    """
    group_by_axis: dict[int, Scope] = {axis: (axis,) for axis in grids}
    for scope in sorted({*table_scopes, *(factor.scope for factor in factors)}):
        group = merge_scopes(group_by_axis[axis] for axis in scope)
        group_by_axis.update(dict.fromkeys(group, group))
    factors_by_group: dict[Scope, list[Factor]] = {}
    for factor in factors:
        group = group_by_axis[factor.scope[0]] if factor.scope else ()
        factors_by_group.setdefault(group, []).append(factor)
    joint_weights = []
    for group, group_factors in factors_by_group.items():
        if prod(len(grids[axis].values) for axis in group) > MAX_GRID_POINTS:
            raise IntractableError
        log_weights = multiply_factors(group_factors, group).log_values
        log_total = np.logaddexp.reduce(np.ravel(log_weights))
        if log_total == -np.inf:
            return None
        if group:
            joint_weights.append(Factor(group, log_weights - log_total))
    return joint_weights


def _limit_grid_values(message: ForwardMessage, size_fraction: float) -> ForwardMessage:
    """Return `message`, with its smoother averaged if the tables for all points of the joint grids are too large.

    Raises:
        IntractableError: Even without the smoother, they exceed `size_fraction` of the limit.
    """
    point_counts = {axis: weights.log_values.size for weights in message.joint_weights for axis in weights.scope}
    value_count = 0
    for conditional in message.conditionals:
        if conditional.parameter_axes:
            entry_count = prod(length for member, length in conditional.axis_lengths.items() if member >= 0)
            value_count += point_counts[conditional.parameter_axes[0]] * entry_count
    if value_count > size_fraction * MAX_GRID_VALUES:
        raise IntractableError
    for scope, part in message.smoother.grid_values.items():
        value_count += point_counts[scope[0]] * len(part.entries)
    return message.average_smoother() if value_count > MAX_GRID_VALUES else message
