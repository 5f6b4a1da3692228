"""Decides when the filter's window ends in a checkpoint, and which checkpoints to keep.

Every decision depends only on the model, the history and the nominal time limit, and never on the clock. A replayed
log therefore gets the same checkpoints.
"""

import numpy as np

from stratagem.agent.inference.belief.checkpoint import Checkpoint, Deferral
from stratagem.agent.inference.belief.conditioning import list_state_variables
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.exact.schedule_selection import build_evidence_schedule
from stratagem.agent.inference.exact.variable_elimination import estimate_exact_seconds
from stratagem.agent.inference.pruning import prune_network
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.arrays import UNKNOWN

# The capacity of a window, in hidden variables. It is proportional to the time limit, within bounds.
_WINDOW_CAPACITY_PER_SECOND = 1000
_MIN_WINDOW_CAPACITY = 32
_MAX_WINDOW_CAPACITY = 512
_MAX_SHORT_HORIZON = 128  # Steps. A short mission gets checkpoints only if it has too many hidden variables.
_MAX_WINDOW_STEP_COUNT = 32  # In a longer mission.
_MAX_NARROW_NODE_COUNT = 24  # Hidden nodes in a step. With more, exact inference over two steps is too expensive.
_MAX_WINDOW_ENTRY_COUNT = 2**20  # In the tables of a window, if all hidden nodes of a step depend on each other.
_MAX_JOINT_NODE_COUNT = 15  # The number of mutually dependent binary nodes that this estimate assumes at most.
_MAX_NOISE_BITS = 12  # log2 of the joint states of a step's hidden nodes, if none of them is in the forward interface.
_MAX_DEFERRED_FORGETTING = 0.06  # The forgetting rate times the steps between two projections.

# Limits on a window that is extended because its checkpoint would be approximate, for each second of the time limit.
_EXTENDED_VARIABLES_PER_SECOND = 20_000  # Hidden ones.
_EXTENDED_ANCESTORS_PER_SECOND = 1000  # Hidden ancestors of evidence, which are expensive to sample.
_EXTENDED_PASS_TIME_FRACTION = 0.02  # For one exact pass over `_EXTENDED_PASS_SAMPLE_COUNT` parameter samples.
_EXTENDED_PASS_SAMPLE_COUNT = 64
_MAX_EXTENDED_SECONDS = 10.0  # A longer time limit counts as this one.
_EXTENSION_GROWTH = 0.125  # The fraction by which an extended window grows between two attempts.
_MAX_RETRY_VARIABLE_COUNT = 1000  # Hidden ones in an extended window, beyond which no exact message is tried again.

_FULL_SIZE_SECONDS = 1.0  # Below this time limit, the size limits of exact filtering shrink.
_MIN_SIZE_FRACTION = 0.1

_REPROJECTION_TIME_FRACTION = 0.25
_MAX_REPROJECTION_SECONDS = 1.0  # A longer time limit counts as this one.
_RECENT_CHECKPOINT_COUNT = 4  # Thinning starts at this position from the end.


def compute_size_fraction(seconds: float) -> float:
    """Return the fraction of the size limits of exact filtering that applies under the time limit `seconds`.

    A decision makes about ten passes over the same tables, and one more step can make them many times larger. If time
    is short, a projection therefore takes over early, and leaves time for the planner.
    """
    return max(min(seconds / _FULL_SIZE_SECONDS, 1.0), _MIN_SIZE_FRACTION)


class CheckpointPolicy:
    """The default policy of `WindowFilter`. It has no state. In each method, `seconds` is the nominal time limit."""

    def find_next_step(self, model: CompiledMission, history: History, seconds: float) -> int | None:
        """Return the completed step at which the next checkpoint is due, or None if none is."""
        capacity = min(max(seconds * _WINDOW_CAPACITY_PER_SECOND, _MIN_WINDOW_CAPACITY), _MAX_WINDOW_CAPACITY)
        is_short = model.horizon <= _MAX_SHORT_HORIZON
        forgetting_rate = model.max_forgetting_rate
        last_attempt_step = history.checkpoints[-1].step if history.checkpoints else 0
        deferred_step_count = last_attempt_step - max(history.checkpoint_step, 0)
        first_step = last_attempt_step + 1 + int(deferred_step_count * _EXTENSION_GROWTH)
        if _is_wide_and_separating(model, history, first_step):
            return first_step
        if is_short and len(model.possibly_hidden_nodes) * model.horizon <= capacity and not forgetting_rate:
            return None

        max_entry_count = _MAX_WINDOW_ENTRY_COUNT * compute_size_fraction(seconds)
        total_count = 0
        hidden_counts = _count_hidden_nodes(model, history, first_step, _MAX_SHORT_HORIZON + 1)
        for step_count, hidden_count in enumerate(hidden_counts, 1):
            total_count += hidden_count
            # Forgetting is applied at checkpoints, so there is one at every step for as long as they are exact.
            is_exact = not (total_count and history.is_projected)
            must_forget = forgetting_rate and (is_exact or forgetting_rate * step_count >= _MAX_DEFERRED_FORGETTING)
            is_full = total_count > capacity or (not is_short and step_count >= _MAX_WINDOW_STEP_COUNT)
            is_wide = hidden_count > _MAX_NARROW_NODE_COUNT and hidden_count * model.horizon > capacity
            entry_count = total_count * 2 ** min(hidden_count, _MAX_JOINT_NODE_COUNT)
            if must_forget or is_full or is_wide or entry_count > max_entry_count:
                return first_step + step_count - 1
        return None

    def should_try_exact_message(self, model: CompiledMission, window: History, seconds: float) -> bool:
        """Return whether to attempt the exact forward message of `window`, whose checkpoint is exact or absent."""
        if not any(isinstance(entry, Deferral) for entry in window.checkpoints):
            return True
        hidden_counts = _count_hidden_nodes(model, window, window.checkpoint_step + 1, window.last_completed_step + 1)
        return sum(hidden_counts) <= _MAX_RETRY_VARIABLE_COUNT * compute_size_fraction(seconds)

    def can_extend_window(self, model: CompiledMission, window: History, seconds: float) -> bool:
        """Return whether exact conditioning on `window` fits the time limit, so that a projection can be deferred."""
        if model.max_forgetting_rate:
            return False
        seconds = min(seconds, _MAX_EXTENDED_SECONDS)
        last_step = window.last_completed_step
        plan_matrix = window.executed_actions[: last_step + 1]
        variables = list_state_variables(model, last_step)
        pruned = prune_network(model, window, plan_matrix, variables, keep_all_evidence=True)
        graph = pruned.graph
        is_in_window = graph.network_variable >= model.get_variable(window.checkpoint_step + 1, 0)
        is_hidden = is_in_window & (graph.observed_state == UNKNOWN)
        if np.count_nonzero(is_hidden) > seconds * _EXTENDED_VARIABLES_PER_SECOND:
            return False
        if pruned.has_nonconjugate_evidence:  # Each parameter sample then also needs a pass over the message.
            is_hidden = graph.observed_state == UNKNOWN
        if np.count_nonzero(is_hidden & graph.is_plan_independent) > seconds * _EXTENDED_ANCESTORS_PER_SECOND:
            return False
        if not pruned.has_plan_independent_evidence:
            return pruned.is_consistent
        sample_count = _EXTENDED_PASS_SAMPLE_COUNT if pruned.distributions else 1
        max_pass_seconds = seconds * _EXTENDED_PASS_TIME_FRACTION * compute_size_fraction(seconds)
        schedule = build_evidence_schedule(graph, model.node_count)
        if schedule is None or estimate_exact_seconds(schedule, sample_count) > max_pass_seconds:
            return False
        selected_schedule = InferenceEngine(pruned, None).evidence_schedule  # Trial runs may prefer mini-buckets.
        return selected_schedule is not None and selected_schedule.is_exact

    def select_projection_base(
        self, model: CompiledMission, checkpoints: tuple[Checkpoint, ...], step: int, seconds: float
    ) -> tuple[Checkpoint, ...]:
        """Return the checkpoints that a projection at `step` is conditioned on. With none, it starts from step 0.

        The errors of successive projections accumulate, so a new one starts as early as a fraction of the time allows.
        """
        if not checkpoints or model.max_forgetting_rate:
            return checkpoints
        available_seconds = _REPROJECTION_TIME_FRACTION * min(seconds, _MAX_REPROJECTION_SECONDS)
        earliest_step = step - available_seconds / checkpoints[-1].seconds_per_step
        if earliest_step <= 0:
            return ()
        affordable = (checkpoint for checkpoint in checkpoints if checkpoint.step >= earliest_step)
        return (next(affordable, checkpoints[-1]),)

    def thin_checkpoints(self, checkpoints: tuple[Checkpoint, ...]) -> tuple[Checkpoint, ...]:
        """Return a subset whose gaps grow geometrically with age, and whose size is therefore logarithmic.

        A report that is n steps late then requires recomputing about 2n steps.
        """
        kept = list(checkpoints)
        for index in range(len(kept) - _RECENT_CHECKPOINT_COUNT, 0, -1):
            merged_gap = kept[index + 1].step - kept[index - 1].step
            age = kept[-1].step - kept[index + 1].step
            if merged_gap <= age:
                del kept[index]
        return tuple(kept)


def _is_wide_and_separating(model: CompiledMission, history: History, step: int) -> bool:
    """Return whether `step` is completed, and its hidden nodes are wide but not in the forward interface or a goal.

    A checkpoint then loses nothing, whereas each later decision would repeat the inference on a step in the window.
    """
    if model.parameters or step > history.last_completed_step:
        return False
    hidden_nodes = [node for node in model.possibly_hidden_nodes if history.observations.item(step, node) == UNKNOWN]
    noise_bits = np.log2(model.network.state_counts[hidden_nodes]).sum()
    _, predicate_nodes = model.split_variable(model.objective.predicate_variables)
    lasting_nodes = {*model.interface_nodes, *predicate_nodes.tolist()}
    return bool(noise_bits > _MAX_NOISE_BITS) and lasting_nodes.isdisjoint(hidden_nodes)


def _count_hidden_nodes(model: CompiledMission, history: History, first_step: int, max_step_count: int) -> list[int]:
    """Return the number of unobserved nodes at each completed step from `first_step` on, for up to `max_step_count`."""
    observations = history.observations[first_step : history.last_completed_step + 1]
    is_hidden = observations[:max_step_count, model.possibly_hidden_nodes] == UNKNOWN
    counts: list[int] = np.count_nonzero(is_hidden, axis=1).tolist()
    return counts
