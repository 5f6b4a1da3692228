"""The exact Bayes filter on sparse joint tables, whose cost per step does not depend on the number of steps.

Each completed step but the last becomes a checkpoint. A late report or a correction removes the checkpoints from its
step on, so the filter then starts from an earlier one.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from stratagem.agent.inference.belief.checkpoint import Checkpoint
from stratagem.agent.inference.belief.checkpoint_policy import CheckpointPolicy
from stratagem.agent.inference.belief.history import History
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.arrays import UNKNOWN, States
from stratagem.agent.tabular.checkpoints import (
    CompletedTotals,
    TabularCheckpoint,
    build_message_checkpoint,
    read_checkpoint,
)
from stratagem.agent.tabular.evidence import StepEvidence
from stratagem.agent.tabular.expansion import ImpossibleEvidenceError, JointTable
from stratagem.agent.tabular.forward_pass import (
    Marginals,
    StepQuery,
    advance_table,
    compute_joint_table,
    create_empty_table,
)
from stratagem.agent.tabular.step_network import get_step_network
from stratagem.agent.tabular.step_statistics import (
    compute_probabilities,
    compute_step_rewards,
    list_objective_nodes,
)


@dataclass(frozen=True, eq=False)
class InterfacePosterior:
    """The part of the posterior on which the later steps depend.

    Attributes:
        model: The mission.
        history: The evidence, with the filter's checkpoints.
        table: The interface table after the last completed step, without the evidence of the current step.
    """

    model: CompiledMission
    history: History
    table: JointTable

    @property
    def current_step(self) -> int:
        """The first step that is not completed."""
        return self.history.last_completed_step + 1


@dataclass(frozen=True, eq=False)
class TabularBelief(InterfacePosterior):
    """The posterior given a history.

    Attributes:
        previous_table: The interface table before the last completed step.
        marginals: Those of the events, the effects and the terminal node at that step, given all evidence.
        totals: The totals of the completed steps; in an ongoing run, of those that its window has.
    """

    previous_table: JointTable
    marginals: Marginals
    totals: CompletedTotals

    def compute_forecasts(self) -> Marginals:
        """Return the marginals of the nodes that the last completed step observed, given the earlier steps alone."""
        step = self.history.last_completed_step
        evidence = StepEvidence.from_history(self.model, self.history, step)
        nodes = set(np.flatnonzero(self.history.observations[step] != UNKNOWN).tolist())
        query = StepQuery(step, evidence.remove_reports(self.model), nodes)
        return advance_table(self.model, self.previous_table, query).marginals

    def list_awaited_nodes(self) -> list[str]:
        """Return the names of the nodes with `seen: before` whose state at the current step is uncertain."""
        model = self.model
        nodes = {name: node for name, node in model.chance_nodes.items() if model.nodes[node].observability == "before"}
        if not nodes or self.current_step > model.horizon:
            return []
        evidence = StepEvidence.from_history(model, self.history, self.current_step)
        table = compute_joint_table(model, self.table, self.current_step, evidence, nodes.values())
        return [name for name, node in nodes.items() if np.ptp(table.columns[node])]


def compute_interface_posterior(model: CompiledMission, history: History) -> InterfacePosterior | None:
    """Return that part of `compute_tabular_belief`, for consistent evidence. An observed interface needs no filter.

    Raises:
        NotTabularError: A table has too many rows.
    """
    columns = np.array(get_step_network(model).interface_columns, np.int64)
    steps, nodes = model.split_variable(model.get_variable(history.last_completed_step + 1, 0) + columns)
    if (steps < 0).any() or (history.observations[steps, nodes] == UNKNOWN).any():
        return compute_tabular_belief(model, history)
    states = history.observations[steps, nodes, None].astype(np.int16)
    return InterfacePosterior(model, history, JointTable(dict(zip(columns.tolist(), states, strict=True)), np.ones(1)))


def compute_tabular_belief(model: CompiledMission, history: History) -> TabularBelief | None:
    """Return the posterior given `history`, or None if its evidence has probability 0.

    Raises:
        NotTabularError: A table has too many rows.
    """
    last_step = history.last_completed_step
    nodes = {*model.chance_nodes.values(), *list_objective_nodes(model)}
    if model.terminal_node is not None:
        nodes.add(model.terminal_node)
    try:
        checkpoints = _update_checkpoints(model, history, last_step)
        previous = _get_start(model, history, checkpoints)
        current_evidence = (
            StepEvidence.from_history(model, history, last_step + 1) if last_step < model.horizon else None
        )
        query = StepQuery(last_step, StepEvidence.from_history(model, history, last_step), nodes)
        table, marginals = advance_table(model, previous.table, query, current_evidence)
    except ImpossibleEvidenceError:
        return None
    totals = _add_step_totals(model, previous.totals, last_step, marginals)
    return TabularBelief(model, replace(history, checkpoints=checkpoints), table, previous.table, marginals, totals)


def compute_tabular_checkpoint(
    model: CompiledMission, window: History, kept_nodes: Collection[int]
) -> Checkpoint | None:
    """Return the posterior of `kept_nodes` at the last completed step of `window`; None if its evidence is impossible.

    Raises:
        NotTabularError: The posterior has too many states.
    """
    step = window.last_completed_step
    try:
        table = infer_step_nodes(model, window, step, kept_nodes)
    except ImpossibleEvidenceError:
        return None
    return build_message_checkpoint(model, step, table)


def infer_step_nodes(
    model: CompiledMission, history: History, step: int, nodes: Collection[int], choices: States | None = None
) -> JointTable:
    """Return the distribution of `nodes` at `step`, given the evidence up to then, and under `choices` [action] if any.

    Raises:
        ImpossibleEvidenceError: That evidence has probability 0.
        NotTabularError: A table has too many rows.
    """
    previous = _get_start(model, history, _update_checkpoints(model, history, step))
    evidence = StepEvidence.from_history(model, history, step, choices)
    return compute_joint_table(model, previous.table, step, evidence, nodes)


def _update_checkpoints(model: CompiledMission, history: History, end_step: int) -> tuple[Checkpoint, ...]:
    """Return the usable checkpoints of `history`, before `end_step`, extended up to the step before that."""
    checkpoints = tuple(
        entry
        for entry in history.checkpoints
        if isinstance(entry, Checkpoint) and entry.step < end_step and _is_readable(model, entry)
    )
    first_step = checkpoints[-1].step + 1 if checkpoints else 0
    for step in range(first_step, end_step):
        previous = _get_start(model, history, checkpoints)
        query = StepQuery(step, StepEvidence.from_history(model, history, step), list_objective_nodes(model))
        table, marginals = advance_table(model, previous.table, query)
        totals = _add_step_totals(model, previous.totals, step, marginals)
        checkpoint = TabularCheckpoint.from_table(model, step, table, totals)
        checkpoints = CheckpointPolicy().thin_checkpoints((*checkpoints, checkpoint))
    return checkpoints


def _is_readable(model: CompiledMission, checkpoint: Checkpoint) -> bool:
    """Return whether the filter can start from `checkpoint`. An ongoing run has no earlier steps to start from."""
    if isinstance(checkpoint, TabularCheckpoint) or model.mission.is_ongoing:
        return True
    objective = model.objective
    has_past_goals = objective.is_conjunctive and any(goal.step <= checkpoint.step for goal in objective.goals)
    return not (checkpoint.is_projection or has_past_goals)


def _get_start(model: CompiledMission, history: History, checkpoints: tuple[Checkpoint, ...]) -> TabularCheckpoint:
    """Return the last of `checkpoints` in the filter's own form or, if there are none, the one before step 0."""
    if checkpoints and isinstance(checkpoints[-1], TabularCheckpoint):
        return checkpoints[-1]
    step = checkpoints[-1].step if checkpoints else -1
    table = read_checkpoint(model, history, checkpoints[-1]) if checkpoints else create_empty_table(model)
    return TabularCheckpoint.from_table(model, step, table, CompletedTotals.create_empty(model))


def _add_step_totals(
    model: CompiledMission, totals: CompletedTotals, step: int, marginals: Marginals
) -> CompletedTotals:
    objective = model.objective
    rewards = objective.rewards
    indices = np.flatnonzero(objective.predicate_variables // model.node_count == step).tolist()
    probabilities = totals.predicate_probabilities.copy()
    probabilities[indices] = compute_probabilities(model, [objective.predicates[index] for index in indices], marginals)
    return CompletedTotals(
        rewards=totals.rewards + rewards.discounts[step] * compute_step_rewards(rewards, step, marginals),
        predicate_probabilities=probabilities,
    )
