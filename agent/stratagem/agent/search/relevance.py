"""Fixes the actions that are d-separated from the objective and the constraints, so that no search spends time on them.

Pruning keeps every ancestor of a goal or a reward. Evidence, and actions that intervene on effects, cut off more than
that, which the Bayes-ball algorithm (Shachter, 1998) finds. An *entry* is an index into a flattened plan matrix
[step, action].
"""

import numpy as np

from stratagem.agent.inference.bayes_ball import BayesBall
from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.graph import OPEN
from stratagem.agent.model.objective import Objective
from stratagem.agent.runtime import cost_model
from stratagem.agent.runtime.arrays import UNKNOWN, Ints, States
from stratagem.agent.search.space.options import OpenOptions


def _find_last_relevant_step(belief: Belief, objective: Objective) -> int:
    """Return a step after which `objective` has no reward, and nothing else that a search must unroll."""
    model = belief.model
    history = belief.history
    last_step = max(int(objective.variables.max(initial=0)) // model.node_count, history.last_completed_step + 1)
    has_later_evidence = history.likelihoods or (history.observations[last_step + 1 :] != UNKNOWN).any()
    return model.horizon if objective.predicates or model.evidence_actions or has_later_evidence else last_step


class RelevanceAnalysis:
    """The inference engine whose inputs are the open actions that can matter.

    Args:
        belief: The belief that the plans start from.
        objective: The goals, rewards and constraints.
        open_options: The options that remain.
        seconds: The time limit of the d-separation test, which is skipped if its estimate exceeds this.

    Attributes:
        engine: The engine, in which the irrelevant actions have their default choices.
    """

    def __init__(self, belief: Belief, objective: Objective, open_options: OpenOptions, seconds: float) -> None:
        self._belief = belief
        self._open_options = open_options
        plan_matrix = open_options.plan_matrix[: _find_last_relevant_step(belief, objective) + 1]
        self.engine = belief.build_engine(plan_matrix, objective.variables)
        graph = self.engine.graph
        self._relevant_entries = graph.plan_offset
        has_interventions = graph.input_count > 0 and belief.model.actions.sets_effects
        if has_interventions and cost_model.estimate_bayes_ball_seconds(len(graph.state_count)) <= seconds:
            self._fix_separated_actions(objective)

    def list_irrelevant_actions(self) -> list[str]:
        """Return the names of the open actions that affect nothing in the objective, nor precede one that does."""
        actions = self._belief.model.actions
        names = actions.names
        relevant_names = actions.include_predecessors(
            names[entry % len(names)] for entry in self._relevant_entries.tolist()
        )
        has_options = (self._open_options.plan_matrix == OPEN).any(axis=0).tolist()
        return [
            name for name, is_open in zip(names, has_options, strict=True) if is_open and name not in relevant_names
        ]

    def _fix_separated_actions(self, objective: Objective) -> None:
        """Run Bayes-ball, and rebuild the engine without the inputs that can safely keep their defaults."""
        actions = self._belief.model.actions
        input_entries = self.engine.graph.plan_offset
        bayes_ball = self._build_bayes_ball()
        target_indices = self.engine.pruned.propagation.graph_index[objective.variables]
        targets = target_indices[target_indices != UNKNOWN].tolist()
        self._relevant_entries = input_entries[sorted(bayes_ball.find_relevant_inputs(targets))]
        # An input stays open if it may make the evidence impossible, or if its default constrains other actions.
        is_fixed = actions.is_independent[input_entries % len(actions.specs)]
        is_fixed[sorted(bayes_ball.find_relevant_inputs(targets, bayes_ball.find_refutable_evidence()))] = False
        if is_fixed.any():
            plan_matrix = self._assign_defaults(input_entries[is_fixed])
            self.engine = self._belief.build_engine(plan_matrix, objective.variables)

    def _assign_defaults(self, entries: Ints) -> States:
        """Return the open plan matrix with the choices of the default options at `entries`."""
        options = self._open_options.options
        defaults = options.select_options(options.compute_group_offsets()[:-1])
        plan_matrix = self._open_options.plan_matrix.copy()
        default_matrix = np.zeros_like(plan_matrix)
        step_actions = defaults.action.repeat(defaults.step_count)
        default_matrix[defaults.step, step_actions] = defaults.choice.repeat(defaults.step_count)
        plan_matrix.put(entries, default_matrix.take(entries))
        return plan_matrix

    def _build_bayes_ball(self) -> BayesBall:
        """Return Bayes-ball on the engine's graph, given the inputs that set their effect under every plan."""
        model = self._belief.model
        graph_index = self.engine.pruned.propagation.graph_index
        forced_inputs: set[int] = set()
        input_by_intervened_variable: dict[int, int] = {}
        for input_index, entry in enumerate(self.engine.graph.plan_offset.tolist()):
            step, action = divmod(entry, len(model.actions.specs))
            spec = model.actions.specs[action]
            if not spec.is_required or spec.schedules or spec.is_durative or action in model.precondition_nodes:
                continue
            if model.legality and action in model.legality.executed_nodes:
                continue
            forced_inputs.add(input_index)
            variable = graph_index.item(model.get_variable(step, model.chance_nodes[spec.node.name]))
            if variable != UNKNOWN and not spec.is_evidence:
                input_by_intervened_variable[variable] = input_index
        return BayesBall(self.engine.graph, forced_inputs, input_by_intervened_variable)
