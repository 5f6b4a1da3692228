"""The exact forward message of the filter, stored as a small Bayesian network.

The message is the joint posterior of the parameters and some hidden variables. Those are the variables of the last
step, and the earlier ones whose elimination would create a large table, such as a common cause.

The *smoother* adds the earlier variables of goals and constraints, each conditional on later variables: the backward
kernels of forward filtering, backward sampling. They are descendants in the message, so they are barren in every query
that is not about them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.conditional_tables import (
    EMPTY_TABLES,
    ConditionalTables,
    build_tables,
    build_virtual_evidence,
    concatenate_tables,
)
from stratagem.agent.inference.belief.log_factors import Factor, multiply_factors, sum_out_last
from stratagem.agent.inference.parameters.grids import Grids, compute_marginal_weights
from stratagem.agent.runtime.arrays import Bools, Floats, Ints, to_int_array

MAX_GRID_POINTS = 4096  # Of a group of mutually dependent parameters.
MAX_TABLE_ENTRIES = 2**18  # Of one factor, with its parameter axes.


class IntractableError(Exception):
    """The exact forward message exceeds a size limit."""


class SelectedTables(NamedTuple):
    """The part of a message that a query needs.

    Attributes:
        tables: The conditional probability tables, parents first.
        has_evidence: [table] whether its variable is evidence or an ancestor of evidence.
    """

    tables: ConditionalTables
    has_evidence: Bools


class _EncodedConditional(NamedTuple):
    """A conditional in linear space. Virtual evidence, if any, restores the entries that were raised to a floor."""

    table: ConditionalTables
    virtual_evidence: ConditionalTables | None


@dataclass(frozen=True, eq=False)
class ForwardMessage:
    """The joint posterior of some hidden variables and parameters. The default message is empty.

    Attributes:
        conditionals: The distribution of each hidden variable given its parents in the message, parents first.
        grids: The grid of each parameter axis.
        joint_weights: The normalized posterior weights of each group of mutually dependent parameter axes.
        smoother: The backward kernels of the past variables of goals and constraints.
        smoother_support: For each state of each variable of `smoother`, whether it may be possible.
        smoother_parents: The variables of `conditionals` that `smoother` depends on.
        smoother_error: The summed standard deviations of the entries of `smoother` that were averaged over parameters.
    """

    conditionals: Sequence[Factor] = ()
    grids: Grids = field(default_factory=dict)
    joint_weights: Sequence[Factor] = ()
    smoother: ConditionalTables = EMPTY_TABLES
    smoother_support: Bools = field(default_factory=lambda: np.zeros(0, np.bool_))
    smoother_parents: frozenset[int] = frozenset()
    smoother_error: float = 0.0

    @property
    def is_empty(self) -> bool:
        """Whether it has neither variables nor parameters."""
        return not (self.conditionals or self.grids or len(self.smoother.variable))

    @cached_property
    def variables(self) -> Ints:
        """The network variables of `conditionals`, then those of `smoother`."""
        return np.append(to_int_array(conditional.child for conditional in self.conditionals), self.smoother.variable)

    @cached_property
    def supports(self) -> dict[int, Bools]:
        """For each variable of `conditionals`, whether each state may be possible."""
        return propagate_supports(self.conditionals, {})

    @property
    def placeholder_probabilities(self) -> Floats:
        """For each state of each of `variables`, 1 if it may be possible, else 0. Pruning needs only this support."""
        return np.concatenate([*self.supports.values(), self.smoother_support]).astype(np.float64)

    @cached_property
    def _encoded_conditionals(self) -> list[_EncodedConditional]:
        return [
            _EncodedConditional(build_tables(conditional), build_virtual_evidence(conditional))
            for conditional in self.conditionals
        ]

    @cached_property
    def _marginal_weights(self) -> dict[int, Factor]:
        """The marginal posterior of each parameter axis."""
        return {
            axis: Factor((axis,), compute_marginal_weights(weights, axis))
            for weights in self.joint_weights
            for axis in weights.scope
        }

    def average_parameters(self) -> ForwardMessage:
        """Return an approximation without parameters, in which each table is averaged over their marginals."""
        conditionals = [self._average_conditional(conditional) for conditional in self.conditionals]
        return replace(self.average_smoother(), conditionals=conditionals, grids={}, joint_weights=())

    def _average_conditional(self, conditional: Factor) -> Factor:
        """Return the expectation of `conditional` over each of its parameter axes."""
        for axis in conditional.parameter_axes:
            scope = (*(member for member in conditional.scope if member != axis), axis)
            conditional = sum_out_last(multiply_factors([conditional, self._marginal_weights[axis]], scope))
        return conditional

    def average_smoother(self) -> ForwardMessage:
        """Return the message with only `smoother` averaged over the parameters. The last step stays exact."""
        probabilities = self.smoother.probability.copy()
        error = self.smoother_error
        for scope, part in self.smoother.grid_values.items():
            log_weights = multiply_factors([self._marginal_weights[axis] for axis in scope], scope).log_values
            weights = np.exp(log_weights).ravel()
            means = weights @ part.values
            probabilities[part.entries] = means[part.columns]
            error += float(np.sqrt(weights @ (part.values - means) ** 2).sum())
        smoother = self.smoother._replace(probability=probabilities, grid_values={})
        return replace(self, smoother=smoother, smoother_error=error)

    def select_tables(self, used_variables: Iterable[int], evidence_ancestors: Iterable[int]) -> SelectedTables:
        """Return the tables of `used_variables`, of all virtual evidence, and of the ancestors of both.

        Args:
            used_variables: The variables of the message that a graph refers to.
            evidence_ancestors: Those of them that are ancestors of the graph's evidence.
        """
        selected = set(used_variables)
        has_evidence = set(evidence_ancestors)
        parts: list[tuple[ConditionalTables, bool]] = []  # Children first.
        if not selected.issubset(self.supports):
            selected |= self.smoother_parents
            parts.append((self.smoother, False))
        for conditional, encoded in zip(reversed(self.conditionals), reversed(self._encoded_conditionals), strict=True):
            variable = conditional.child
            if encoded.virtual_evidence:
                parts.append((encoded.virtual_evidence, True))
                has_evidence.add(variable)
            if variable in has_evidence:
                has_evidence.update(conditional.scope)
            if encoded.virtual_evidence or variable in selected:
                selected.update(conditional.scope)
                parts.append((encoded.table, variable in has_evidence))
        parts.reverse()
        flags = np.array([flag for _, flag in parts], np.bool_).repeat([len(tables.variable) for tables, _ in parts])
        return SelectedTables(concatenate_tables([tables for tables, _ in parts]), flags)


def propagate_supports(conditionals: Sequence[Factor], known_supports: Mapping[int, Bools]) -> dict[int, Bools]:
    """Return for each variable whether each state has a positive probability under some possible parent states.

    Args:
        conditionals: The distributions of the variables, parents first.
        known_supports: The supports of parents that are not among those variables.
    """
    supports: dict[int, Bools] = {}
    for conditional in conditionals:
        parents = conditional.scope[:-1]
        is_possible = conditional.log_values > -np.inf
        for axis, parent in enumerate(parents):
            support = supports.get(parent, known_supports.get(parent))
            if support is not None and not support.all():
                is_possible = is_possible.compress(support, axis)
        supports[conditional.child] = is_possible.any(axis=tuple(range(len(parents))))
    return supports
