"""Score-based structure learning: pgmpy's greedy hill climbing on the Bayesian information criterion (BIC).

At a local optimum the search restarts from a Markov-equivalent graph, which it reaches by reversing covered arcs
(Chickering, 1995). Missing values are handled by stochastic structural EM: they are imputed from the current network,
and the structure is learned again. `rows` is always [row, node] state indices, with UNKNOWN for a missing value.
"""

from functools import cache
from math import log, prod
from typing import Any, NamedTuple

import numpy as np

from stratagem.agent.learning.parameter_learning import count_family_states, fit_tables
from stratagem.agent.runtime.arrays import UNKNOWN, Ints, States

type Arcs = set[tuple[int, int]]  # (parent, child) node indices.

_MAX_IMPUTATION_ROUNDS = 4
_MAX_STALLED_RESTARTS = 12
_MAX_TABLE_ENTRIES = 2**16
_OVERSIZED_TABLE_PENALTY = 1e6  # For each row and family member. It is finite, so that score differences are defined.


class StructureConstraints(NamedTuple):
    """Prior knowledge that the learned graph must satisfy.

    Attributes:
        required: Arcs that it must have.
        forbidden: Arcs that it must not have.
        max_parents: The maximum in-degree.
    """

    required: Arcs
    forbidden: Arcs
    max_parents: int

    @property
    def oriented_arcs(self) -> Arcs:
        """The arcs that the constraints do not allow to be reversed."""
        return self.required | {(child, parent) for parent, child in self.forbidden}


def list_parents(arcs: Arcs, node_count: int) -> list[list[int]]:
    """Return the sorted parents of each node."""
    return [sorted(parent for parent, child in arcs if child == node) for node in range(node_count)]


def learn_structure(
    rows: States, cardinalities: Ints, constraints: StructureConstraints, rng: np.random.Generator
) -> Arcs:
    """Return the arcs of a directed acyclic graph that is a local maximum of the BIC.

    Args:
        rows: [row, node] the data.
        cardinalities: [node] state counts.
        constraints: Prior knowledge. The required arcs must be acyclic.
        rng: The source of imputations and of restarts.
    """
    if not (rows == UNKNOWN).any():
        return _run_hill_climbing(rows, cardinalities, constraints, rng)
    arcs = constraints.required
    for _ in range(_MAX_IMPUTATION_ROUNDS):
        previous_arcs = arcs
        _, imputed_rows = fit_tables(rows, cardinalities, list_parents(arcs, len(cardinalities)), rng)
        # The search does not start from `previous_arcs`, which would keep it in the optimum of a worse imputation.
        arcs = _run_hill_climbing(imputed_rows, cardinalities, constraints, rng)
        arcs = _prune_unsupported_arcs(rows, cardinalities, arcs, constraints.required)
        if arcs == previous_arcs:
            break
    return arcs


def find_reversible_arcs(arcs: Arcs, node_count: int) -> Arcs:
    """Return the arcs that are reversed in some Markov-equivalent graph, and whose direction no data can identify."""
    return arcs - set(_build_dag(arcs, node_count).to_pdag().directed_edges)


def _compute_family_bic(rows: States, cardinalities: Ints, family: list[int]) -> float:
    """Return the BIC term of a family whose child is last, on rows without missing values.

    pgmpy's BIC groups a data frame for each family, which is many times slower.
    """
    entry_count = prod(cardinalities[family].tolist())
    if entry_count > _MAX_TABLE_ENTRIES:
        return -_OVERSIZED_TABLE_PENALTY * len(rows) * len(family)
    counts = count_family_states(rows, cardinalities, family)
    frequencies = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    log_likelihood = float((counts * np.log(np.where(counts > 0, frequencies, 1))).sum())
    free_parameter_count = entry_count - len(counts)
    return log_likelihood - log(max(len(rows), 2)) / 2 * free_parameter_count


def _prune_unsupported_arcs(rows: States, cardinalities: Ints, arcs: Arcs, required: Arcs) -> Arcs:
    """Return `arcs` without those that do not raise the BIC on the rows in which their family is observed.

    Values that are imputed under an arc are evidence for that arc, so the imputed data alone cannot justify it.
    """
    remaining_arcs = set(arcs)
    for parent, child in sorted(arcs - required):
        other_parents = sorted(tail for tail, head in remaining_arcs if head == child and tail != parent)
        family = [*other_parents, parent, child]
        complete_rows = rows[(rows[:, family] != UNKNOWN).all(axis=1)]
        score_with_arc = _compute_family_bic(complete_rows, cardinalities, family)
        score_without_arc = _compute_family_bic(complete_rows, cardinalities, [*other_parents, child])
        if score_with_arc <= score_without_arc:
            remaining_arcs.remove((parent, child))
    return remaining_arcs


def _run_hill_climbing(
    rows: States, cardinalities: Ints, constraints: StructureConstraints, rng: np.random.Generator
) -> Arcs:
    """Climb from the required arcs, on rows without missing values, until the restarts bring no further gain."""
    import pandas as pd  # pandas and pgmpy are slow to import.
    from pgmpy.causal_discovery import ExpertKnowledge, HillClimbSearch
    from pgmpy.structure_score import BaseStructureScore

    node_count = len(cardinalities)
    column_major_rows = np.asfortranarray(rows)

    @cache
    def score_family(node: int, parents: frozenset[int]) -> float:
        return _compute_family_bic(column_major_rows, cardinalities, [*sorted(parents), node])

    class CachedBicScore(BaseStructureScore):  # type: ignore[misc]
        def local_score(self, variable: int, parents: tuple[int, ...]) -> float:
            return score_family(variable, frozenset(parents))

    # pgmpy reads only the column labels of this frame. They are integers, because it breaks ties by the iteration
    # order of a set, which for strings differs between processes.
    placeholder_frame = pd.DataFrame(np.zeros((2, node_count), np.int64)).astype("category")
    knowledge = ExpertKnowledge(
        required_edges=sorted(constraints.required), forbidden_edges=sorted(constraints.forbidden)
    )
    search = HillClimbSearch(
        scoring_method=CachedBicScore(placeholder_frame),
        max_indegree=constraints.max_parents,
        expert_knowledge=knowledge,
        return_type="dag",
        show_progress=False,
    )
    start_arcs = constraints.required
    stalled_restart_count = 0
    while stalled_restart_count < _MAX_STALLED_RESTARTS:
        search.set_params(start_dag=_build_dag(start_arcs, node_count))
        arcs = {(int(parent), int(child)) for parent, child in search.fit(placeholder_frame).causal_graph_.edges()}
        stalled_restart_count = stalled_restart_count + 1 if arcs == start_arcs else 0
        start_arcs = _sample_equivalent_graph(arcs, node_count, constraints.oriented_arcs, rng)
    return arcs


def _sample_equivalent_graph(arcs: Arcs, node_count: int, oriented_arcs: Arcs, rng: np.random.Generator) -> Arcs:
    """Return the graph after some random reversals of covered arcs that are not in `oriented_arcs`.

    An arc is covered if its two ends have the same other parents. Reversing it keeps the score, but changes the moves
    that are available to the hill climber.
    """
    parent_sets = [set(parents) for parents in list_parents(arcs, node_count)]
    for _ in range(int(rng.integers(1, node_count + 1))):
        covered_arcs = [
            (parent, child)
            for child, parents in enumerate(parent_sets)
            for parent in sorted(parents)
            if parents == parent_sets[parent] | {parent} and (parent, child) not in oriented_arcs
        ]
        if covered_arcs:
            parent, child = covered_arcs[rng.integers(len(covered_arcs))]
            parent_sets[child].remove(parent)
            parent_sets[parent].add(child)
    return {(parent, child) for child, parents in enumerate(parent_sets) for parent in parents}


def _build_dag(arcs: Arcs, node_count: int) -> Any:
    """Return the graph as a pgmpy `DAG`."""
    from pgmpy.base import DAG

    dag = DAG()
    dag.add_nodes_from(range(node_count))
    dag.add_edges_from(sorted(arcs))
    return dag
