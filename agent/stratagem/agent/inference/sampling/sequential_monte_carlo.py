"""The kernel of backward sampling through an elimination schedule, as sequential Monte Carlo.

Variables are sampled in the reverse order of elimination, each in proportion to the product of its bucket. If the
schedule is exact, the particles are independent samples of the posterior. Otherwise the mini-bucket messages act as
twisting functions (Lindsten, Helske and Vihola, 2018): a split bucket multiplies a particle's weight by the bucket's
sum divided by the product of its messages, and the population is resampled when the weights become uneven.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.exact.elimination_passes import EliminationWorkspace
from stratagem.agent.inference.exact.elimination_schedule import EliminationSchedule
from stratagem.agent.inference.extended_range import LOG_RADIX, align_mantissa, normalize_mantissa, split_float
from stratagem.agent.inference.graph import Graph
from stratagem.agent.inference.sampling.simd import WORD_BITS, ZEROS_WORD
from stratagem.agent.runtime.arrays import Floats, Ints, Rows, States, Words
from stratagem.agent.runtime.jit import allocating_kernel, inline_subroutine, subroutine

# A table entry of 0 counts as RADIX ** _ZERO_EXPONENT. A population in which every particle contradicts the evidence
# therefore continues with those that contradict it least, at a weight that is negligible beside any other's.
_ZERO_EXPONENT = -1e7
MIN_CONSISTENT_LOG_WEIGHT = _ZERO_EXPONENT * LOG_RADIX / 2  # A lower log weight includes such a contradiction.
_MIN_ESS_RATIO = 0.5  # A population is resampled below this.


class _Population(NamedTuple):
    """The particles, and the product of the current bucket for each in extended range."""

    states: States  # [variable, particle]
    weights: Floats  # [particle] with mean 1
    root_ancestors: Ints  # [particle] the initial particle from which it descends
    # [state, particle] The row after the variable's last state holds the product of the bucket's messages.
    mantissas: Floats
    exponents: Floats
    totals: Floats  # [particle] the sum of `mantissas` over the states
    indices: Ints  # [particle] scratch memory


@subroutine
def _multiply_by_table(
    graph: Graph,
    schedule: EliminationSchedule,
    workspace: EliminationWorkspace,
    population: _Population,
    table: int,
    variable: int,
    lane: int,
) -> None:
    """Multiply a table into the bucket's product or, if `variable` is summed out of it, into that of the messages."""
    entries = population.indices
    entries[:] = schedule.entry_start[table]
    stride = 1
    variable_stride = 0
    for axis in range(schedule.rank[table] - 1, -1, -1):
        member = schedule.scope[table, axis]
        if member == variable:
            variable_stride = stride
        else:
            for particle in range(len(entries)):
                entries[particle] += stride * population.states[member, particle]
        stride *= graph.state_count[member]
    state_count = graph.state_count[variable]
    for row in range(state_count) if variable_stride else range(state_count, state_count + 1):
        for particle in range(len(entries)):
            entry = entries[particle] + row * variable_stride
            mantissa = workspace.values[entry, lane] if workspace.is_nonzero[entry] else 0.0
            if mantissa == 0:
                mantissa = 1.0
                exponent = _ZERO_EXPONENT
            elif len(workspace.exponents):
                exponent = workspace.exponents[entry, lane]
            else:
                mantissa, exponent = split_float(mantissa)
            population.mantissas[row, particle], population.exponents[row, particle] = normalize_mantissa(
                population.mantissas[row, particle] * mantissa, population.exponents[row, particle] + exponent
            )


@inline_subroutine
def _sum_states(population: _Population, state_count: int) -> None:
    """Align each particle's mantissas to one exponent, which is stored in row 0, and sum them."""
    for particle in range(len(population.totals)):
        max_exponent = -np.inf
        for state in range(state_count):
            max_exponent = max(max_exponent, population.exponents[state, particle])
        total = 0.0
        for state in range(state_count):
            mantissa = population.mantissas[state, particle]
            mantissa = align_mantissa(mantissa, population.exponents[state, particle], max_exponent)
            population.mantissas[state, particle] = mantissa
            total += mantissa
        population.totals[particle] = total
        population.exponents[0, particle] = max_exponent


@inline_subroutine
def _update_weights(population: _Population, state_count: int) -> tuple[float, float]:
    """Apply a split bucket's incremental weights; return the log of their weighted mean, and the ESS ratio."""
    weights = population.weights
    exponents = population.exponents[0]
    max_exponent = -np.inf
    for particle in range(len(weights)):
        weights[particle], weight_exponent = split_float(
            weights[particle] * population.totals[particle] / population.mantissas[state_count, particle]
        )
        exponents[particle] += weight_exponent - population.exponents[state_count, particle]
        max_exponent = max(max_exponent, exponents[particle])
    mean = 0.0
    for particle in range(len(weights)):
        weights[particle] = align_mantissa(weights[particle], exponents[particle], max_exponent)
        mean += weights[particle] / len(weights)
    sum_of_squares = 0.0
    for particle in range(len(weights)):
        weights[particle] /= mean
        sum_of_squares += weights[particle] ** 2
    return np.log(mean) + max_exponent * LOG_RADIX, len(weights) / sum_of_squares


@inline_subroutine
def _gather_in_place(values: Floats | Ints | States, ancestors: Ints) -> None:
    """Set values[:] = values[ancestors] for ascending `ancestors`, reading each value before it is overwritten."""
    for particle in range(len(ancestors)):
        if ancestors[particle] > particle:
            values[particle] = values[ancestors[particle]]
    for particle in range(len(ancestors) - 1, -1, -1):
        if ancestors[particle] < particle:
            values[particle] = values[ancestors[particle]]


@subroutine
def _resample_population(population: _Population, sampled_variables: Ints, state_count: int) -> None:
    """Resample `sampled_variables` and the first `state_count` rows of the bucket's product, systematically."""
    ancestors = population.indices
    particle_count = len(ancestors)
    uniform_offset = np.random.random()
    cumulative_weight = 0.0
    filled_count = 0
    for particle in range(particle_count):
        cumulative_weight += population.weights[particle]
        population.weights[particle] = 1.0
        while filled_count < particle_count and filled_count + uniform_offset < cumulative_weight:
            ancestors[filled_count] = particle
            filled_count += 1
    ancestors[filled_count:] = ancestors[filled_count - 1]  # Rounding can leave the last one unfilled.
    for variable in sampled_variables:
        _gather_in_place(population.states[variable], ancestors)
    for state in range(state_count):
        _gather_in_place(population.mantissas[state], ancestors)
    _gather_in_place(population.totals, ancestors)
    _gather_in_place(population.root_ancestors, ancestors)


@inline_subroutine
def _sample_states(population: _Population, variable: int, state_count: int) -> None:
    """Sample `variable` for each particle in proportion to the bucket's product, by inverse transform."""
    for particle in range(len(population.totals)):
        remainder = np.random.random() * population.totals[particle]
        sampled_state = 0
        for state in range(state_count):
            if remainder >= 0 and population.mantissas[state, particle] > 0:
                sampled_state = state
            remainder -= population.mantissas[state, particle]
        population.states[variable, particle] = sampled_state


@subroutine
def _sample_population(  # noqa: C901
    graph: Graph, schedule: EliminationSchedule, workspace: EliminationWorkspace, population: _Population, lane: int
) -> float:
    """Sample equally weighted particles; return the log of an unbiased estimate of P(evidence) divided by the root."""
    unit = len(graph.state_count)
    log_correction = 0.0
    for particle in range(len(population.weights)):
        population.weights[particle] = 1.0
        population.root_ancestors[particle] = particle
    for position in range(len(schedule.order) - 1, -1, -1):
        variable = schedule.order[position]
        state_count = graph.state_count[variable]
        for row in range(state_count + 1):
            population.mantissas[row] = 1.0
            population.exponents[row] = 0.0
        is_split = False
        for message in range(schedule.table_start[position], schedule.table_start[position + 1]):
            if schedule.summed_variable[message] != variable:
                continue
            left = schedule.left[message]
            right = schedule.right[message]
            _multiply_by_table(graph, schedule, workspace, population, left, variable, lane)
            is_split = right > unit and schedule.left[right] == unit  # Then `right` is a compensation table.
            if is_split:
                _multiply_by_table(graph, schedule, workspace, population, message, variable, lane)
                log_correction += workspace.log_scale[left, lane] - workspace.log_scale[message, lane]
            elif right != unit:
                _multiply_by_table(graph, schedule, workspace, population, right, variable, lane)
        _sum_states(population, state_count)
        if is_split:
            log_increment, ess_ratio = _update_weights(population, state_count)
            log_correction += log_increment
            if ess_ratio < _MIN_ESS_RATIO:
                _resample_population(population, schedule.order[position + 1 :], state_count)
        _sample_states(population, variable, state_count)
    if not schedule.is_exact:
        _resample_population(population, schedule.order, 0)
    return log_correction


@inline_subroutine
def _write_bit_planes(
    graph: Graph, variable: int, states: States, bits: Words, first_row: int, first_word: int
) -> None:
    """Write a variable's `states` [particle] to `bits`, with one row for each state but the first."""
    for state in range(1, graph.state_count[variable]):
        for word in range(len(states) // WORD_BITS):
            mask = ZEROS_WORD
            for bit in range(WORD_BITS):
                mask |= np.uint64(states[word * WORD_BITS + bit] == state) << np.uint64(bit)
            bits[first_row + state - 1, first_word + word] = mask


@inline_subroutine
def _compute_ancestry_ess(root_ancestors: Ints) -> float:
    """Return the effective sample size if particles with one root ancestor, which are adjacent, count as one."""
    sum_of_squares = 0
    run_length = 0
    for particle in range(len(root_ancestors)):
        if particle and root_ancestors[particle] != root_ancestors[particle - 1]:
            run_length = 0
        sum_of_squares += 2 * run_length + 1
        run_length += 1
    return len(root_ancestors) ** 2 / sum_of_squares


@allocating_kernel
def sample_populations(
    graph: Graph,
    schedule: EliminationSchedule,
    workspace: EliminationWorkspace,
    bits: Words,
    plane_start: Rows,
    first_word: int,
    population_count: int,
    population_words: int,
    seed: int,
) -> tuple[Floats, Floats]:
    """Sample independent populations of particles, and write them to `bits` as consecutive words.

    Args:
        graph: The graph.
        schedule: A schedule for its plan-independent evidence.
        workspace: The schedule's tables, with one lane for each population or one lane for all.
        bits: [row, word] receives the bit planes of the eliminated variables.
        plane_start: [variable] its first row in `bits`.
        first_word: The first word to write.
        population_count: The number of populations.
        population_words: The size of a population, in words of 64 particles.
        seed: A 32-bit random seed.

    Returns:
        For each population, the log of the factor that turns the root into an unbiased estimate of P(evidence), and a
        conservative effective sample size divided by the population size.
    """
    np.random.seed(seed)  # numba keeps this state for each thread, apart from NumPy's.
    particle_count = population_words * WORD_BITS
    max_state_count = 0
    for state_count in graph.state_count:
        max_state_count = max(max_state_count, state_count)
    population = _Population(
        states=np.empty((len(graph.state_count), particle_count), np.int16),
        weights=np.zeros(particle_count),
        root_ancestors=np.zeros(particle_count, np.int64),
        mantissas=np.empty((max_state_count + 1, particle_count)),
        exponents=np.empty((max_state_count + 1, particle_count)),
        totals=np.zeros(particle_count),
        indices=np.zeros(particle_count, np.int64),
    )
    log_corrections = np.zeros(population_count)
    ess_ratios = np.zeros(population_count)
    for index in range(population_count):
        log_corrections[index] = _sample_population(
            graph, schedule, workspace, population, index % len(workspace.totals)
        )
        ess_ratios[index] = _compute_ancestry_ess(population.root_ancestors) / particle_count
        word = first_word + index * population_words
        for variable in schedule.order:
            _write_bit_planes(graph, variable, population.states[variable], bits, plane_start[variable], word)
    return log_corrections, ess_ratios
