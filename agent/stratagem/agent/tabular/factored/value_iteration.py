"""Resumable value iteration on a factored model, from the last step backwards.

The *depth* of a value function is the number of steps that it covers. Where the same stage repeats, the least and the
greatest change in one backup bound the values at every greater depth (MacQueen's bounds). So a solution can act on a
long or infinite horizon after a few backups, with a known error, and it skips the remaining ones once that vanishes.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple, Self

import numpy as np

from stratagem.agent.runtime.arrays import Floats
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import raise_if_cancelled
from stratagem.agent.tabular.factored.backup import Policy
from stratagem.agent.tabular.factored.model import FactoredModel, FactoredStage

MAX_LAYER_BYTES = 2**27  # Of all layers of a solution.
MIN_USEFUL_DEPTH = 10  # Backups of a repeating stage, after which a run acts on the values.
_TYPICAL_CONVERGENCE_DEPTH = 60  # Backups of a repeating stage.
_RELATIVE_TOLERANCE = 1e-11  # Of the largest value, for the distance between the bounds.
_ROUNDING_ERROR = 1e-15  # Of the largest value, in the change of one backup.
_TIME_MARGIN = 1.15  # A backup starts only if this multiple of its time remains.
MICROSECONDS_PER_SECOND = 1e6


class ValueLayer(NamedTuple):
    """The value function at one depth.

    Attributes:
        values: [state] a lower bound on the optimal value.
        policy: [state] the joint action that is best at the first step.
        error: The most by which the optimum exceeds `values`.
        min_change: The least difference from the values of the previous depth.
        max_change: The greatest such difference.
        magnitude: The largest absolute value.
    """

    values: Floats
    policy: Policy
    error: float = 0.0
    min_change: float = 0.0
    max_change: float = 0.0
    magnitude: float = 0.0


class ValueBounds(NamedTuple):
    """Bounds on the optimal values at the start of a step: `layer.values + offset`, and that plus `error`.

    `is_converged` tells whether the bounds have met, and `is_useful` whether a run should act on them.
    """

    layer: ValueLayer
    offset: float
    error: float
    is_converged: bool
    is_useful: bool


@dataclass(frozen=True, eq=False)
class FactoredSolution:
    """A factored model with the value functions so far. It is immutable: `run_backups` returns a new one.

    Attributes:
        model: The model.
        layers: By depth, the value functions that are kept. Depth 0 is always present.
        measured_seconds: The recent time of one backup, or 0 if none was timed.
    """

    model: FactoredModel
    layers: Mapping[int, ValueLayer]
    measured_seconds: float = 0.0

    @classmethod
    def create_initial(cls, model: FactoredModel) -> Self:
        """Return the solution without any backup."""
        return cls(model, {0: ValueLayer(np.zeros(model.state_count), np.zeros(model.state_count, np.int16))})

    @property
    def layer_byte_count(self) -> int:
        """The memory of one layer."""
        return self.layers[0].values.nbytes + self.layers[0].policy.nbytes

    @property
    def byte_count(self) -> int:
        """The memory of its layers, without that of `model`."""
        return len(self.layers) * self.layer_byte_count

    @property
    def backup_seconds(self) -> float:
        """The measured or else the estimated time of one backup."""
        return self.measured_seconds or self.model.backup_seconds

    @property
    def can_keep_required_layers(self) -> bool:
        """Whether the memory limit allows one layer for each sequence of equal stages, and those of a useful depth."""
        layer_count = 1 if self.model.is_ongoing else self.model.repetition_counts.count(0) + MIN_USEFUL_DEPTH
        return (1 + layer_count) * self.layer_byte_count <= MAX_LAYER_BYTES

    def get_bounds(self, step: int) -> ValueBounds | None:
        """Return the bounds at the start of `step`, or None if the backups have not reached the stage of that step."""
        target_depth = self._get_depth(step)
        depth = self._find_nearest_depth(target_depth)
        if depth == target_depth or (depth and self._count_repetitions(depth) >= target_depth - depth):
            return self._extrapolate_layer(depth, target_depth - depth)
        return None

    def get_policy(self, step: int) -> Policy:
        """Return the best known joint action [state] at `step`. It may be that of a later step."""
        return self.layers[self._find_nearest_depth(self._get_depth(step))].policy

    def is_complete(self, step: int) -> bool:
        """Return whether the values at the start of `step` are optimal."""
        bounds = self.get_bounds(step)
        return bounds is not None and bounds.is_converged

    def estimate_remaining_seconds(self, step: int, repetition_limit: int = _TYPICAL_CONVERGENCE_DEPTH) -> float:
        """Return about how long the values of `step` still take, if its own stage needs `repetition_limit` backups."""
        target_depth = self._get_depth(step)
        depth = self._find_nearest_depth(target_depth)
        backup_count = 0.0
        while depth < target_depth:
            run_length = min(1 + self._count_repetitions(depth + 1), target_depth - depth)
            is_last_run = run_length == target_depth - depth
            backup_count += min(run_length, repetition_limit if is_last_run else _TYPICAL_CONVERGENCE_DEPTH)
            if is_last_run:
                break
            depth += int(run_length)
        return backup_count * self.model.backup_seconds

    def run_backups(self, step: int, budget: ComputeBudget) -> Self:
        """Return the last solution of `iterate_backups`."""
        (solution,) = deque(self.iterate_backups(step, budget), maxlen=1)
        if solution is self and self.measured_seconds > self.model.backup_seconds and not self.is_complete(step):
            # One slow backup must not end the work for good.
            return replace(self, measured_seconds=(self.measured_seconds + self.model.backup_seconds) / 2)
        return solution

    def iterate_backups(self, step: int, budget: ComputeBudget) -> Iterator[Self]:
        """Yield this solution, and that after each backup for `step` within `budget`, which counts microseconds."""
        solution = self
        yield solution
        while (
            not solution.is_complete(step)
            and budget.get_remaining_evaluations() > 0
            and budget.get_remaining_seconds() > _TIME_MARGIN * solution.backup_seconds
        ):
            solution = solution.add_layer(step)
            budget.record_evaluations(math.ceil(MICROSECONDS_PER_SECOND * self.model.backup_seconds))
            yield solution

    def run_backups_until_useful(self, step: int) -> Self:
        """Return the solution after the backups without which a run cannot act on the values of `step`."""
        solution = self
        while not ((bounds := solution.get_bounds(step)) and bounds.is_useful):
            solution = solution.add_layer(step)
        return solution

    def select_deeper(self, other: Self | None) -> Self:
        """Return `other` if it has the same model and more backups, and else this solution."""
        is_deeper = other is not None and other.model is self.model and max(other.layers) > max(self.layers)
        return other if other and is_deeper else self

    def add_layer(self, step: int) -> Self:
        """Return the solution after one more backup towards the incomplete values of `step`."""
        raise_if_cancelled()
        start_time = perf_counter()
        target_depth = self._get_depth(step)
        depth = self._find_nearest_depth(target_depth)
        previous = self.layers[depth]
        skipped_count = self._count_repetitions(depth) if depth else 0
        if 0 < skipped_count < target_depth - depth:
            bounds = self._extrapolate_layer(depth, skipped_count)
            if bounds.is_converged:
                previous = previous._replace(values=previous.values + bounds.offset, error=bounds.error)
                depth += int(skipped_count)
        layer = back_up_layer(self._get_stage(depth + 1), previous, self.model.discount)
        layers = {kept: self.layers[kept] for kept in self.layers if kept <= target_depth}
        if self.model.is_ongoing:
            layers = {0: layers[0]}
        solution = replace(self, layers=layers | {depth + 1: layer}, measured_seconds=perf_counter() - start_time)
        return solution.limit_bytes(MAX_LAYER_BYTES)

    def limit_bytes(self, max_bytes: int) -> Self:
        """Return the solution without the layers that exceed `max_bytes`. The deepest one is always kept.

        The layers that changed most evenly go first, since the next shallower one is closest to them.
        """
        excess_count = len(self.layers) - max_bytes // self.layer_byte_count
        if excess_count <= 0:
            return self
        depths = sorted(self.layers)[1:-1]
        depths.sort(key=lambda depth: self.layers[depth].max_change - self.layers[depth].min_change)
        dropped_depths = set(depths[:excess_count])
        return replace(self, layers={key: layer for key, layer in self.layers.items() if key not in dropped_depths})

    def _get_depth(self, step: int) -> float:
        """Return the number of steps from `step` on, which may be infinite."""
        return math.inf if self.model.is_ongoing else len(self.model.stages) + 1 - step

    def _get_stage(self, depth: int) -> FactoredStage:
        """Return the stage whose backup gives the layer at `depth`."""
        return self.model.stages[-1 if self.model.is_ongoing else -depth]

    def _find_nearest_depth(self, target_depth: float) -> int:
        if target_depth in self.layers:
            return int(target_depth)
        return max(depth for depth in self.layers if depth <= target_depth)

    def _count_repetitions(self, depth: int) -> float:
        """Return how many of the next greater depths have the same stage as `depth`."""
        return math.inf if self.model.is_ongoing else self.model.repetition_counts[-depth]

    def _extrapolate_layer(self, depth: int, backup_count: float) -> ValueBounds:
        """Return bounds on the values after `backup_count` more backups of the stage of `depth`."""
        layer = self.layers[depth]
        discount = self.model.discount
        weight = backup_count if discount == 1 else discount * (1 - discount**backup_count) / (1 - discount)
        offset = weight * layer.min_change
        error = weight * (layer.max_change - layer.min_change)
        tolerance = _RELATIVE_TOLERANCE * (layer.magnitude + abs(offset)) + _ROUNDING_ERROR * weight * layer.magnitude
        is_converged = error <= tolerance
        is_useful = is_converged or depth >= MIN_USEFUL_DEPTH
        return ValueBounds(layer, offset, error + discount**backup_count * layer.error, is_converged, is_useful)


def back_up_layer(stage: FactoredStage, previous: ValueLayer, discount: float) -> ValueLayer:
    """Return the layer of a step with that `stage`, given the `previous` depth's layer."""
    values, policy = stage.back_up_values(discount * previous.values)
    changes = values - previous.values
    magnitude = float(np.abs(values).max())
    return ValueLayer(values, policy, discount * previous.error, float(changes.min()), float(changes.max()), magnitude)
