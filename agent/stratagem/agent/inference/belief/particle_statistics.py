"""Monte Carlo estimates from equally weighted particles, so that several queries can share one set of them."""

import numpy as np

from stratagem.agent.inference.belief.checkpoint import RewardTotals
from stratagem.agent.inference.belief.particles import Particles
from stratagem.agent.inference.sampling.simd import WORD_BITS
from stratagem.agent.model.rewards import RewardEntries
from stratagem.agent.runtime.arrays import Floats, Ints, compute_offsets


def count_particles(particles: Particles) -> int:
    """Return the number of particles in all words."""
    word_count: int = particles.parameter_values.shape[1]
    return word_count * WORD_BITS


def compute_state_frequencies(particles: Particles, variables: list[int]) -> list[Floats]:
    """Return for each of the hidden `variables` the frequency [state, word] of its states in each word."""
    frequencies = []
    for variable in variables:
        planes = particles.bit_planes[variable]
        counts = np.empty((len(planes) + 1, planes.shape[1]))
        counts[1:] = np.bitwise_count(planes)
        counts[0] = WORD_BITS - counts[1:].sum(axis=0)
        frequencies.append(counts / WORD_BITS)
    return frequencies


def decode_states(particles: Particles, variables: list[int]) -> Ints:
    """Return the state [variable, particle] of each of the hidden `variables`."""
    states = []
    for variable in variables:
        bits = np.unpackbits(np.ascontiguousarray(particles.bit_planes[variable]).view(np.uint8), axis=1)
        states.append(np.arange(1, len(bits) + 1) @ bits)
    return np.array(states)


def estimate_reward_totals(particles: Particles, entries: RewardEntries, term_count: int) -> RewardTotals:
    """Return the sum of `entries`, whose variables are hidden, for each term. The words must be independent."""
    variables, variable_indices = np.unique(entries.variable, return_inverse=True)
    frequencies = compute_state_frequencies(particles, variables.tolist())
    rows = compute_offsets(map(len, frequencies))[variable_indices] + entries.state
    entry_rewards = entries.weight[:, None] * np.vstack(frequencies)[rows]  # [entry, word]
    totals = np.zeros((term_count, entry_rewards.shape[1]))
    np.add.at(totals, entries.term, entry_rewards)
    return RewardTotals(totals.mean(axis=1), totals.var(axis=1, ddof=1) / totals.shape[1])
