"""Multi-start expectation-maximization (EM) for a structure with latent nodes.

Tables that are symmetric in a latent node's states are a fixed point of EM, and the complete-case counts give exactly
such tables. So EM starts from the structure's tables and from random ones. Short runs select among the starts
(Biernacki, Celeux and Govaert, 2003), and the best continue to convergence. `rows` is always [row, node] state indices,
with UNKNOWN for a missing value.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from stratagem.agent.learning.expectation_step import compute_expected_counts, find_exactly_solvable_rows
from stratagem.agent.learning.parameter_learning import CompleteCaseCounts, FittedTables, ParentLists
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, States

_MAX_OBSERVED_FRACTION = 0.05  # A node that is observed together with each child in fewer rows counts as latent.
_RESTART_COUNT = 8
_SHORT_RUN_WINDOWS = 3
_SHORT_RUN_ROWS = 500  # With more distinct rows, the short runs use a random sample of this size.
_MAX_WINDOWS = 100
_WINDOW_ITERATIONS = 10  # Averaged, since Gibbs sampling makes each iteration noisy.
_CONVERGENCE_NATS = 1e-3  # The least gain for each window.
_RESTART_MARGIN_NATS = 2.0  # What a random start must gain to replace the structure's meaning of the latent states.
_RESTART_MARGIN_DEVIATIONS = 3.0  # Added to that margin, in standard deviations of the sampling noise.
_SMOOTHING_WEIGHT = 0.01  # Of the uniform distribution in a start, since EM cannot leave a zero.
_SYMMETRY_BREAKING_WEIGHT = 0.5  # Of the random table in a start, where the given table is symmetric.


class _Estimate(NamedTuple):
    """The result of one EM run.

    Attributes:
        log_posterior: The mean over the last window, up to a constant.
        log_posterior_std: Its standard deviation within that window.
        probabilities: [entry] all tables, concatenated.
    """

    log_posterior: float
    log_posterior_std: float
    probabilities: Floats


def find_latent_nodes(rows: States, parents: ParentLists) -> list[int]:
    """Return the nodes that have children, and that are rarely or never observed together with any of them."""
    is_observed = rows != UNKNOWN
    latent_nodes = []
    for node in range(len(parents)):
        fractions = [(is_observed[:, node] & is_observed[:, child]).mean() for child in _list_children(node, parents)]
        if fractions and max(fractions) < _MAX_OBSERVED_FRACTION:
            latent_nodes.append(node)
    return latent_nodes


def fit_latent_tables(
    rows: States, cardinalities: Ints, parents: ParentLists, given_tables: Sequence[Floats], rng: np.random.Generator
) -> FittedTables:
    """Estimate the tables, preferring the local optimum in which latent states keep their meaning in `given_tables`.

    Args:
        rows: [row, node] the data.
        cardinalities: [node] state counts.
        parents: The structure, in topological order.
        given_tables: For each node, the structure's table [parent configuration, state].
        rng: The source of random starts and of Gibbs samples.
    """
    optimizer = _EmOptimizer(rows, cardinalities, parents, rng)
    short_run_optimizer = optimizer
    if optimizer.row_count > _SHORT_RUN_ROWS:
        sampled_rows = rng.choice(rows, _SHORT_RUN_ROWS, replace=False)
        short_run_optimizer = _EmOptimizer(sampled_rows, cardinalities, parents, rng)
    has_evidence = _find_nodes_with_evidence(rows, parents)

    def optimize_best_start(starts: list[Floats]) -> _Estimate:
        short_runs = [short_run_optimizer.run_em(start, _SHORT_RUN_WINDOWS) for start in starts]
        best_run = max(short_runs, key=lambda estimate: estimate.log_posterior)
        return optimizer.run_em(best_run.probabilities, _MAX_WINDOWS)

    symmetric_tables = _find_symmetric_tables(given_tables, cardinalities, parents, find_latent_nodes(rows, parents))
    perturbation = [_SYMMETRY_BREAKING_WEIGHT if node in symmetric_tables else 0.0 for node in range(len(parents))]
    informed_start_count = _RESTART_COUNT if symmetric_tables else 1
    informed_starts = [
        _sample_start(given_tables, perturbation, has_evidence, rng) for _ in range(informed_start_count)
    ]
    informed = optimize_best_start(informed_starts)

    complete_cases = optimizer.complete_cases
    uninformed_starts = [complete_cases.normalize_rows(complete_cases.counts)]
    for _ in range(_RESTART_COUNT):
        uninformed_starts.append(_sample_start(given_tables, [1.0] * len(parents), has_evidence, rng))
    uninformed = optimize_best_start(uninformed_starts)

    noise = np.hypot(informed.log_posterior_std, uninformed.log_posterior_std)
    margin = _RESTART_MARGIN_NATS + _RESTART_MARGIN_DEVIATIONS * noise
    best = uninformed if uninformed.log_posterior > informed.log_posterior + margin else informed
    return complete_cases.unpack_tables(best.probabilities)


def _list_children(node: int, parents: ParentLists) -> list[int]:
    return [child for child, child_parents in enumerate(parents) if node in child_parents]


def _find_nodes_with_evidence(rows: States, parents: ParentLists) -> Bools:
    """Return [node] whether the node or any of its descendants is observed in some row."""
    has_evidence: Bools = np.any(rows != UNKNOWN, axis=0)
    for node in reversed(range(len(parents))):
        has_evidence[list(parents[node])] |= has_evidence[node]
    return has_evidence


def _sample_start(
    given_tables: Sequence[Floats], random_weights: Sequence[float], has_evidence: Bools, rng: np.random.Generator
) -> Floats:
    """Return [entry] a smoothed mixture of the given tables and random ones, which get `random_weights` [node].

    A node without evidence starts uniform, which is its posterior mean.
    """
    tables = []
    for node, given_table in enumerate(given_tables):
        row_count, cardinality = given_table.shape
        random_table = rng.dirichlet(np.ones(cardinality), row_count)
        mixture = (1 - random_weights[node]) * given_table + random_weights[node] * random_table
        uniform_weight = _SMOOTHING_WEIGHT if has_evidence[node] else 1.0
        tables.append((1 - uniform_weight) * mixture.ravel() + uniform_weight / cardinality)
    return np.concatenate(tables)


def _find_symmetric_tables(
    tables: Sequence[Floats], cardinalities: Ints, parents: ParentLists, latent_nodes: list[int]
) -> set[int]:
    """Return the children of each latent node that has two states which no child's table distinguishes."""
    symmetric_tables = set()
    for node in latent_nodes:
        children = _list_children(node, parents)
        entries_by_state = []  # For each child, [state of the latent node, the entries that are conditional on it].
        for child in children:
            table = tables[child].reshape(*cardinalities[list(parents[child])], -1)
            entries_by_state.append(np.moveaxis(table, parents[child].index(node), 0).reshape(cardinalities[node], -1))
        state_pairs = combinations(np.hstack(entries_by_state), 2)
        if any(np.allclose(first, second, atol=_SMOOTHING_WEIGHT) for first, second in state_pairs):
            symmetric_tables.update(children)
    return symmetric_tables


class _EmOptimizer:
    """Runs EM on one data set from any start. Equal rows that need no sampling are processed once, with a weight."""

    def __init__(self, rows: States, cardinalities: Ints, parents: ParentLists, rng: np.random.Generator) -> None:
        self.complete_cases = CompleteCaseCounts(rows, cardinalities, parents)
        self._rng = rng
        is_exact = find_exactly_solvable_rows(rows == UNKNOWN, cardinalities)
        unique_rows, multiplicities = np.unique(rows[is_exact], axis=0, return_counts=True)
        self._rows = np.ascontiguousarray(np.vstack((unique_rows, rows[~is_exact])))
        self.row_count = len(self._rows)
        self._row_weights = np.ones(self.row_count)
        self._row_weights[: len(unique_rows)] = multiplicities
        self._is_missing = self._rows == UNKNOWN

    def run_em(self, probabilities: Floats, max_windows: int) -> _Estimate:
        """Run EM from `probabilities` [entry], until a window of iterations brings no gain, or for `max_windows`."""
        layout = self.complete_cases.layout
        imputed_rows = self._rows.clip(0)
        previous_log_posterior = -np.inf
        for _ in range(max_windows):
            window_counts = np.zeros(len(probabilities))
            lower_bounds = np.zeros(_WINDOW_ITERATIONS)  # The ELBO, which is tight after an exact E-step.
            for iteration in range(_WINDOW_ITERATIONS):
                log_probabilities = np.log(probabilities)
                seed = int(self._rng.integers(2**32))
                counts, entropy = compute_expected_counts(
                    layout, log_probabilities, imputed_rows, self._is_missing, self._row_weights, seed
                )
                counts += self.complete_cases.counts
                lower_bounds[iteration] = counts @ log_probabilities + entropy
                window_counts += counts
                probabilities = self.complete_cases.normalize_rows(counts)
            log_posterior = float(lower_bounds.mean())
            if log_posterior - previous_log_posterior < _CONVERGENCE_NATS:
                break
            previous_log_posterior = log_posterior
        return _Estimate(log_posterior, float(lower_bounds.std()), self.complete_cases.normalize_rows(window_counts))
