"""The optimal policy's value by expectimax over all histories. It shares no code with the product.

A mission is a dictionary, as in `enumeration_oracle`. A belief is a dictionary from `_HiddenState` to its unnormalized
probability, so values are weighted by the probability of their history.
"""

from collections import defaultdict
from typing import NamedTuple

from tests.support import enumeration_oracle


class _HiddenState(NamedTuple):
    """The true state between two steps. Assignments are tuples of (node name, state name)."""

    parameter_index: int
    previous_states: tuple
    goals_hold: tuple  # For each goal, whether it was met; False until its step.
    early_states: tuple  # The `seen: before` nodes of the next step.


def compute_first_action_values(mission):
    """Return the optimal value of each action at step 1, given as a tuple of items. Nothing is observed before it."""
    return _Expectimax(mission).solve_first_step()


class _Expectimax:
    def __init__(self, mission):
        self._mission = mission
        self._weighted_parameters = list(enumeration_oracle.enumerate_parameter_values(mission))
        self._goals = enumeration_oracle.list_predicates(mission, "goals")
        nodes = mission.get("events", {}) | mission.get("effects", {})
        self._late_nodes = [name for name, node in nodes.items() if node.get("seen", "after") == "after"]
        self._early_nodes = [name for name, node in nodes.items() if node.get("seen") == "before"]

    def solve_first_step(self):
        no_goals = (False,) * len(self._goals)
        prior = {
            _HiddenState(index, (), no_goals, ()): weight for index, (_, weight) in enumerate(self._weighted_parameters)
        }
        (initial_belief,) = self._split_by_observation(prior, 0, {})
        plans = list(enumeration_oracle.iterate_feasible_plans(self._mission))
        return self._compute_action_values(initial_belief, 1, plans)

    def _compute_action_values(self, belief, step, plans):
        """Return the value of each action at `step` of the feasible `plans`, which all share the earlier steps."""
        plans_by_action = defaultdict(list)
        for plan in plans:
            plans_by_action[tuple(plan[step - 1].items())].append(plan)
        return {
            action: sum(
                self._compute_value(posterior, step + 1, remaining_plans)
                for posterior in self._split_by_observation(belief, step, dict(action))
            )
            for action, remaining_plans in plans_by_action.items()
        }

    def _compute_value(self, belief, step, plans):
        if step <= self._mission["horizon"]:
            return max(self._compute_action_values(belief, step, plans).values())
        compute_payoff = enumeration_oracle.make_payoff_function(self._mission, plans[0])
        return sum(weight * compute_payoff(state.goals_hold) for state, weight in belief.items())

    def _split_by_observation(self, belief, step, action):
        """Return one posterior for each observation that can follow `action` before the next decision."""
        posteriors = defaultdict(lambda: defaultdict(float))
        for state, weight in belief.items():
            parameters = self._weighted_parameters[state.parameter_index][0]
            early_outcomes = self._enumerate_early_states(parameters, step)
            for states, probability in self._enumerate_step(parameters, step, action, state):
                goals_hold = tuple(
                    states[name] in goal_states if goal_step == step else held
                    for (name, goal_states, goal_step), held in zip(self._goals, state.goals_hold, strict=True)
                )
                late_observation = tuple(states[name] for name in self._late_nodes) if step else ()
                for early_states, early_probability in early_outcomes:
                    successor = _HiddenState(state.parameter_index, tuple(states.items()), goals_hold, early_states)
                    posteriors[late_observation, early_states][successor] += weight * probability * early_probability
        return posteriors.values()

    def _enumerate_step(self, parameters, step, action, state):
        """Return each assignment of all nodes at `step` that has a nonzero probability, with that probability."""
        mission = self._mission
        previous_states = dict(state.previous_states)
        fixed_states = action | dict(state.early_states)
        action_states = {
            name: action.get(name, enumeration_oracle.get_states(mission, name)[0])
            for name in mission.get("actions", {})
            if name not in mission.get("effects", {})
        }

        def get_distribution(name, states):
            if name in fixed_states:
                return {fixed_states[name]: 1}
            return enumeration_oracle.get_conditional_distribution(
                mission, name, parameters, step, states, previous_states
            )

        outcomes = [(action_states, 1.0)]
        for name in enumeration_oracle.list_chance_nodes(mission):
            outcomes = [
                (states | {name: node_state}, weight * probability)
                for states, weight in outcomes
                for node_state, probability in get_distribution(name, states).items()
                if probability > 0
            ]
        return outcomes

    def _enumerate_early_states(self, parameters, step):
        """Return each assignment of the `seen: before` nodes of the step after `step`, with its probability."""
        outcomes = [((), 1.0)]
        if not 0 < step < self._mission["horizon"]:
            return outcomes
        for name in self._early_nodes:
            distribution = enumeration_oracle.get_conditional_distribution(
                self._mission, name, parameters, step + 1, {}, {}
            )
            outcomes = [
                ((*states, (name, node_state)), weight * probability)
                for states, weight in outcomes
                for node_state, probability in distribution.items()
            ]
        return outcomes
