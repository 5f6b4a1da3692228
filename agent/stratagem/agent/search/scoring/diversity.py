"""Greedy diversity filters, which choose the alternatives to the best plan from a ranked list."""

from dataclasses import dataclass

import numpy as np

from stratagem.agent.runtime.arrays import Bools, Floats, Ints, States

_MIN_DISTANCE_FRACTION = 0.15  # Of the best plan's active genes.
_EQUAL_MEAN_RELATIVE_TOLERANCE = 1e-12
_EQUAL_MEAN_ABSOLUTE_TOLERANCE = 1e-14


def compute_min_distance(best_plan: States) -> int:
    """Return the number of genes in which two alternatives to `best_plan` [gene] must differ."""
    return max(1, round(_MIN_DISTANCE_FRACTION * np.count_nonzero(best_plan)))


@dataclass(frozen=True)
class DiversityFilter:
    """Selects plans that differ enough from the better ones.

    A gene is *active* in a plan if it starts an action. A plan *extends* another if it has the same value in all of
    that plan's active genes, so that it only adds actions.

    Attributes:
        mandatory_genes: The genes that are active even with their default value.
        is_single_step: Whether the mission has one step. Then a plan is rejected only if it extends a better one
            without changing the mean. Otherwise it must extend no better one, and be at least `compute_min_distance`
            away from each selected one.
    """

    mandatory_genes: Ints
    is_single_step: bool

    def select_plans(self, ranked_plans: States, means: Floats, max_count: int) -> Ints:
        """Return the indices of up to `max_count` plans, beginning with the first.

        Args:
            ranked_plans: [plan, gene] the candidates, the best first.
            means: [plan] their mean objective values.
            max_count: The number of plans to select.
        """
        is_active = ranked_plans != 0
        is_active[:, self.mandatory_genes] = True
        selected = [0]
        for index in range(1, len(ranked_plans)):
            if len(selected) == max_count:
                break
            if self.is_single_step:
                is_accepted = not _is_redundant(ranked_plans, is_active, means, index)
            else:
                is_accepted = _is_distant(ranked_plans, is_active, selected, index)
            if is_accepted:
                selected.append(index)
        return np.array(selected)


def _find_extended_plans(ranked_plans: States, is_active: Bools, index: int) -> Bools:
    """Return which of the plans before `index` the plan at `index` extends."""
    is_extended: Bools = ~((ranked_plans[:index] != ranked_plans[index]) & is_active[:index]).any(axis=1)
    return is_extended


def _is_redundant(ranked_plans: States, is_active: Bools, means: Floats, index: int) -> bool:
    """Return whether the plan at `index` equals a better one, or extends one and has the same mean."""
    is_duplicate = (ranked_plans[:index] == ranked_plans[index]).all(axis=1)
    has_equal_mean = np.isclose(
        means[:index], means[index], rtol=_EQUAL_MEAN_RELATIVE_TOLERANCE, atol=_EQUAL_MEAN_ABSOLUTE_TOLERANCE
    )
    return bool((is_duplicate | (_find_extended_plans(ranked_plans, is_active, index) & has_equal_mean)).any())


def _is_distant(ranked_plans: States, is_active: Bools, selected: list[int], index: int) -> bool:
    """Return whether the plan at `index` is far from all `selected` ones, and extends no better plan."""
    differs = ranked_plans[selected] != ranked_plans[index]
    removed_counts = (differs & is_active[selected]).sum(axis=1)
    added_counts = (differs & is_active[index]).sum(axis=1)
    if np.maximum(removed_counts, added_counts).min() < compute_min_distance(ranked_plans[0]):
        return False
    return not _find_extended_plans(ranked_plans, is_active, index).any()
