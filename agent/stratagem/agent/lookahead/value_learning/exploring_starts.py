"""An archive of reached states, from which some training episodes start.

For each plane of the state it keeps one recent scenario in which the plane is far more likely than at the current step.
Episodes that start from the rarest of these reach further planes, as in width-based search (Lipovetzky and Geffner,
2012) and Go-Explore (Ecoffet and others, 2021). They find rewards that a random walk from the current state would not.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.sampling.simd import count_bits, find_lowest_bit
from stratagem.agent.lookahead.value_learning.scenarios import InitialStates, Scenarios
from stratagem.agent.lookahead.value_learning.transitions import derive_seed
from stratagem.agent.lookahead.value_learning.vectors import LANE_COUNT, Singles, find_greater, load_row
from stratagem.agent.runtime.arrays import Floats, Ints
from stratagem.agent.runtime.jit import inline_subroutine

_MIN_INCREASE = 0.5  # In a plane's probability.
_VISIT_MEMORY = 0.7  # The fraction of a visit count that remains after each batch.
_MAX_ROW_COUNT = 1500  # The archive's size is quadratic in it.


class StateArchive(NamedTuple):
    """The archived scenarios. An *entry* belongs to one of the first `InitialStates.rows`.

    Attributes:
        states: [entry, 2, row of the state] the true state and the belief.
        visit_counts: [entry] the recent number of scenario steps that qualified; 0 while the entry is empty.
    """

    states: Singles
    visit_counts: Floats


def create_archive(row_count: int) -> StateArchive:
    """Return an empty archive for states of `row_count` rows. For a state that is too large, it has no entries."""
    if row_count > _MAX_ROW_COUNT:
        row_count = 0
    return StateArchive(np.zeros((row_count, 2, row_count), np.float32), np.zeros(row_count))


def sample_start_entries(archive: StateArchive, count: int, rng: np.random.Generator) -> Ints:
    """Age the visit counts, and return `count` entries that favor the rarely visited; none if all are empty."""
    visit_counts = archive.visit_counts
    visit_counts *= _VISIT_MEMORY
    cumulative_weights = ((visit_counts > 0) / (visit_counts + 1)).cumsum()
    if not cumulative_weights.any():
        return np.zeros(0, np.int64)
    entries: Ints = cumulative_weights.searchsorted(rng.random(count) * cumulative_weights[-1], "right")
    return entries


@inline_subroutine
def archive_states(archive: StateArchive, initial: InitialStates, scenarios: Scenarios, seed: np.uint64) -> None:
    """Offer the states after a step to each entry, which keeps one by reservoir sampling."""
    for entry in range(len(archive.visit_counts)):
        lanes = find_greater(load_row(scenarios.belief, initial.rows[entry]), initial.marginals[entry] + _MIN_INCREASE)
        if not lanes:
            continue
        archive.visit_counts[entry] += count_bits(lanes)
        random_word = derive_seed(seed, entry)
        if random_word * 2.0**-LANE_COUNT * archive.visit_counts[entry] <= count_bits(lanes):
            first_lane = random_word % np.uint64(LANE_COUNT)
            lane = find_lowest_bit(lanes >> first_lane << first_lane or lanes)
            for index in range(initial.state_row_count):
                archive.states[entry, 0, index] = scenarios.truth[initial.rows[index], lane]
                archive.states[entry, 1, index] = scenarios.belief[initial.rows[index], lane]


@inline_subroutine
def restore_states(archive: StateArchive, initial: InitialStates, scenarios: Scenarios, entries: Ints) -> None:
    """Start the first streams from the given `entries` of the archive."""
    for stream in range(len(entries)):
        for lane in range(stream, LANE_COUNT, scenarios.stream_count):
            for index in range(initial.state_row_count):
                scenarios.truth[initial.rows[index], lane] = archive.states[entries[stream], 0, index]
                scenarios.belief[initial.rows[index], lane] = archive.states[entries[stream], 1, index]
