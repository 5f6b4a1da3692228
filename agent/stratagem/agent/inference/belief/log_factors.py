"""Factor algebra for variable elimination, on dense tables in log space so that no probability underflows to 0.

A factor's *scope* lists its axes. A non-negative member is a network variable. A negative member is a parameter axis,
which ranges over the points of the parameter's grid (see `parameters.grids`).
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Floats, Ints

type Scope = tuple[int, ...]


class Factor(NamedTuple):
    """A non-negative function. A *conditional* is a factor that is normalized over the last member of its scope.

    Attributes:
        scope: The variables and the parameter axes that it depends on.
        log_values: The logarithm of its values, with one array axis for each member of `scope`.
    """

    scope: Scope
    log_values: Floats

    @property
    def child(self) -> int:
        """The variable whose distribution this factor is, if it is a conditional."""
        return self.scope[-1]

    @property
    def parameter_axes(self) -> Scope:
        """The parameter axes of the scope, sorted."""
        return tuple(sorted(member for member in self.scope if member < 0))

    @property
    def variables(self) -> Scope:
        """The network variables of the scope, in its order."""
        return tuple(member for member in self.scope if member >= 0)

    @property
    def axis_lengths(self) -> dict[int, int]:
        """The number of states or grid points of each member of the scope."""
        return dict(zip(self.scope, self.log_values.shape, strict=True))

    def align_axes(self, scope: Scope) -> Floats:
        """Return `log_values` with the axes of the superset `scope`, of length 1 where the factor lacks them."""
        if scope == self.scope:
            return self.log_values
        positions = [scope.index(member) for member in self.scope]
        shape = [1] * len(scope)
        for position, length in zip(positions, self.log_values.shape, strict=True):
            shape[position] = length
        return self.log_values.transpose(sorted(range(len(positions)), key=positions.__getitem__)).reshape(shape)


class Substitution(NamedTuple):
    """A variable's state as a deterministic function of other variables.

    Attributes:
        scope: The arguments of the function.
        states: Its values, with one array axis for each member of `scope`.
    """

    scope: Scope
    states: Ints


def merge_scopes(scopes: Iterable[Scope]) -> Scope:
    """Return the sorted union of `scopes`."""
    return tuple(sorted({member for scope in scopes for member in scope}))


def multiply_factors(factors: Sequence[Factor], scope: Scope) -> Factor:
    """Return the product of one or more `factors`. `scope` is the union of their scopes, in any order."""
    log_values = factors[0].align_axes(scope)
    for factor in factors[1:]:
        log_values = log_values + factor.align_axes(scope)
    return Factor(scope, log_values)


def sum_out_last(factor: Factor) -> Factor:
    """Return the sum of `factor` over the last member of its scope."""
    return Factor(factor.scope[:-1], np.logaddexp.reduce(factor.log_values, axis=-1))


def divide_by_marginal(joint: Factor, marginal: Factor) -> Factor:
    """Return the conditional of the last variable of `joint`, where `marginal` is `sum_out_last(joint)`.

    Rows of probability 0 get a state that is possible in another row, so that they do not enlarge the support.
    """
    is_impossible = marginal.log_values == -np.inf
    if not is_impossible.any():
        return Factor(joint.scope, joint.log_values - marginal.log_values[..., None])
    log_values = joint.log_values - np.where(is_impossible, 0.0, marginal.log_values)[..., None]
    possible_state = joint.log_values.argmax() % log_values.shape[-1]
    log_values[..., possible_state] = np.where(is_impossible, 0.0, log_values[..., possible_state])
    return Factor(joint.scope, log_values)


def substitute_variable(factor: Factor, variable: int, substitution: Substitution) -> Factor:
    """Return `factor` with `variable` replaced by a function of other variables. The last variable stays last."""
    added_members = tuple(member for member in substitution.scope if member not in factor.scope)
    scope = added_members + tuple(member for member in factor.scope if member != variable)
    lengths = factor.axis_lengths
    lengths.update(zip(substitution.scope, substitution.states.shape, strict=True))
    indices = dict(zip(scope, np.indices([lengths[member] for member in scope], sparse=True), strict=True))
    indices[variable] = substitution.states[tuple(indices[member] for member in substitution.scope)]
    return Factor(scope, factor.log_values[tuple(indices[member] for member in factor.scope)])
