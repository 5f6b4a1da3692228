"""One step of the exact forward algorithm: replaces a window of steps by a checkpoint with its forward message."""

from collections.abc import Collection
from dataclasses import replace

from stratagem.agent.inference.belief.checkpoint import Checkpoint
from stratagem.agent.inference.belief.family_factors import tabulate_families
from stratagem.agent.inference.belief.forward_message import ForwardMessage
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.message_passing import MessageTargets, advance_message
from stratagem.agent.inference.belief.projection_error import MAX_ERROR
from stratagem.agent.inference.parameters.grids import estimate_quadrature_error
from stratagem.agent.inference.parameters.sample_layout import Distributions
from stratagem.agent.inference.pruning import PrunedGraph, prune_window
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.distributions import ParameterDistribution
from stratagem.agent.runtime.arrays import UNKNOWN, Ints, to_int_array


def compute_message_checkpoint(
    model: CompiledMission,
    window: History,
    fixed_distributions: Distributions | None = None,
    kept_nodes: Collection[int] | None = None,
    size_fraction: float = 1.0,
) -> Checkpoint | None:
    """Return a checkpoint at the last completed step of `window`, or None if its evidence has probability 0.

    Args:
        model: The compiled mission.
        window: A history whose checkpoint, if it has one, holds a forward message and no clusters.
        fixed_distributions: Posteriors at whose means the parameters are fixed. Without them the checkpoint is exact.
        kept_nodes: If given, the message holds only these nodes at its last step: no latent variable, and no goal.
        size_fraction: The fraction of the size limits that the message may use.

    Raises:
        IntractableError: The forward message exceeds a size limit.
    """
    step = window.last_completed_step
    first_variable = model.get_variable(window.checkpoint_step + 1, 0)
    interface, current, goal_variables = _list_target_variables(model, step, kept_nodes)
    query_variables = [*interface, *current, *goal_variables[goal_variables >= first_variable].tolist()]
    pruned = prune_window(model, window, window.executed_actions[: step + 1], query_variables, keep_all_evidence=True)
    if not pruned.is_consistent:
        return None

    known_states = window.extend_known_states(pruned.propagation.known_state)
    previous = window.checkpoint.message if window.checkpoint else ForwardMessage()
    message: ForwardMessage | None = previous
    if len(pruned.graph.state_count) or previous.conditionals or previous.grids:
        # The groups' weights include the window's conjugate updates.
        previous = replace(previous, joint_weights=[group.weights for group in pruned.parameter_groups])
        if fixed_distributions is not None:
            previous = previous.average_parameters()
        families = tabulate_families(pruned, first_variable, previous.grids, fixed_distributions)
        # Hidden goals before this variable are in the previous smoother already.
        earliest_variable = min((conditional.child for conditional in previous.conditionals), default=first_variable)
        smoothed = goal_variables[(goal_variables >= earliest_variable) & (known_states[goal_variables] == UNKNOWN)]
        targets = MessageTargets(interface, current, smoothed.tolist(), kept_nodes is None, size_fraction)
        message = advance_message(previous, families, targets, model.node_count)
    if message is None:
        return None

    term_count = 1 if model.objective.is_conjunctive else max(len(model.objective.predicates), 1)
    return Checkpoint(
        step=step,
        nodes=model.nodes,
        known_states=known_states,
        distributions=_collect_distributions(pruned, message, fixed_distributions or {}, window.window_step_count),
        root_variables=message.variables,
        root_probabilities=message.placeholder_probabilities,
        message=message,
        parameter_error=estimate_quadrature_error(message.grids, message.joint_weights),
        goal_error=min(message.smoother_error / term_count, MAX_ERROR),
    )


def _list_target_variables(
    model: CompiledMission, step: int, kept_nodes: Collection[int] | None
) -> tuple[list[int], list[int], Ints]:
    """Return the interface at `step`, the named variables at `step`, and those of the predicates up to `step`."""
    if kept_nodes is not None:
        return [model.get_variable(step, node) for node in kept_nodes], [], to_int_array(())
    objective_variables = model.objective.predicate_variables
    return (
        [model.get_variable(step, node) for node in model.interface_nodes],
        [model.get_variable(step, node) for node in model.chance_nodes.values()],
        objective_variables[objective_variables < model.get_variable(step + 1, 0)],
    )


def _collect_distributions(
    pruned: PrunedGraph, message: ForwardMessage, fixed_distributions: Distributions, step_count: int
) -> dict[str, ParameterDistribution]:
    """Return by name the persistent parameters' posteriors that `message` lacks, after `step_count` of forgetting."""
    grid_names = {grid.name for grid in message.grids.values()}
    distributions = {}
    for offset in pruned.model.parameter_offsets:
        parameter = pruned.model.parameters[offset]
        if not (parameter.is_redrawn or parameter.name in grid_names):
            posterior = fixed_distributions.get(offset) or pruned.get_distribution(offset)
            distributions[parameter.name] = parameter.apply_forgetting(posterior, step_count)
    return distributions
