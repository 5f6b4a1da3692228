"""The semantics of the core mission language by brute-force enumeration. It has no code in common with the product.

A `mission` is a plain dictionary in normal form: lists of steps and states are explicit, nodes are listed with parents
first, and every prior is `experts`, so that the parameter values can be enumerated too. Other terms:

- `steps`: a plan, with one {action: state} for each step from 1.
- predicate: a tuple (node, allowed states, step). `truth_values` has one Boolean for each predicate.
- `parameter_values`: {(id of the prior, step if it is redrawn or else None): the expert's opinion}.
"""

import math
from collections import defaultdict
from itertools import product
from typing import NamedTuple

BOOLEAN_STATES = ["false", "true"]

_MIN_SNR_MEAN = 1e-15  # A lower mean is 0 up to rounding.


def get_states(mission, name):
    """Return the state names of the node `name`."""
    for section in ("effects", "events", "actions"):
        if name in mission.get(section, {}):
            return mission[section][name].get("states", BOOLEAN_STATES)
    raise KeyError(name)


def list_chance_nodes(mission):
    """Return the names of the events and effects, with parents first."""
    return [*mission.get("events", {}), *mission.get("effects", {})]


def list_predicates(mission, section):
    """Return the predicates of "goals" or "constraints", one for each step of each entry."""
    return [
        (entry["node"], entry["is"], step)
        for entry in mission.get(section, [])
        for step in entry.get("at", [mission["horizon"]])
    ]


def get_initial_observations(mission):
    """Return the mission's `observed` as {(node, step): state}."""
    return {(name, 1): state for name, state in mission.get("observed", {}).items()}


def _iterate_priors(value):
    """Yield every `experts` prior in a nested value."""
    if isinstance(value, dict) and "experts" in value:
        yield value
    elif isinstance(value, dict):
        for child in value.values():
            yield from _iterate_priors(child)
    elif isinstance(value, list):
        for child in value:
            yield from _iterate_priors(child)


def enumerate_parameter_values(mission):
    """Yield each joint assignment of the parameters as (parameter_values, prior probability)."""
    parameters = [
        (prior, step)
        for prior in _iterate_priors(mission)
        for step in (range(mission["horizon"] + 1) if prior.get("redraw") else [None])
    ]
    for expert_indices in product(*(range(len(prior["experts"])) for prior, _ in parameters)):
        probability = 1.0
        parameter_values = {}
        for (prior, step), expert_index in zip(parameters, expert_indices, strict=True):
            weights = prior.get("weights", [1] * len(prior["experts"]))
            probability *= weights[expert_index] / sum(weights)
            parameter_values[id(prior), step] = prior["experts"][expert_index]
        yield parameter_values, probability


def _resolve_probability(mission, name, probability, parameter_values, step):
    """Return any form of `probability` as {state of the node `name`: number}."""
    if isinstance(probability, str):
        probability = mission["parameters"][probability]
    if isinstance(probability, dict) and "experts" in probability:
        probability = parameter_values[id(probability), step if probability.get("redraw") else None]
    if isinstance(probability, dict):
        return probability
    first, second = get_states(mission, name)
    if first == "true":
        return {first: probability, second: 1 - probability}
    return {first: 1 - probability, second: probability}


def get_conditional_distribution(mission, name, parameter_values, step, current_states, previous_states):
    """Return {state: probability} of the node `name` at `step`, without interventions.

    `current_states` and `previous_states` give the state of each parent at this step and at the one before.
    """

    def get_parent_state(parent):
        return previous_states[parent.removeprefix("prev.")] if parent.startswith("prev.") else current_states[parent]

    def resolve_probability(probability):
        return _resolve_probability(mission, name, probability, parameter_values, step)

    default_distribution = {get_states(mission, name)[0]: 1.0}
    if name in mission.get("events", {}):
        event = mission["events"][name]
        can_occur = step > 0 and step in event.get("at", [step])
        return resolve_probability(event["p"]) if can_occur else default_distribution
    effect = mission["effects"][name]
    if step == 0:
        initial = effect.get("initial", default_distribution)
        return {initial: 1.0} if isinstance(initial, str) else resolve_probability(initial)
    if "table" in effect:
        rows = list(product(*(get_states(mission, parent.removeprefix("prev.")) for parent in effect["parents"])))
        return resolve_probability(effect["table"][rows.index(tuple(map(get_parent_state, effect["parents"])))])
    if "noisy_or" in effect:
        causes = effect["noisy_or"]["causes"]
        active = [causes[parent] for parent in causes if get_parent_state(parent) == "true"]
        active.append(effect["noisy_or"].get("leak", 0))
        false_probability = math.prod(resolve_probability(probability)["false"] for probability in active)
        return {"false": false_probability, "true": 1 - false_probability}
    for rule in effect["rules"]:
        conditions = rule.get("if", {}).items()
        if step in rule.get("at", [step]) and all(get_parent_state(parent) in states for parent, states in conditions):
            return resolve_probability(rule["p"])
    raise AssertionError("no rule matches")


def compute_joint_distribution(
    mission, steps, parameter_values, predicates, observations, last_completed_step=0, interventions=()
):
    """Return {truth_values: the joint probability of those and of the evidence}, by the forward algorithm.

    Args:
        mission: The mission.
        steps: The plan. The distribution covers as many steps as it has.
        parameter_values: The value of each parameter.
        predicates: The predicates to evaluate.
        observations: {(node, step): state}.
        last_completed_step: Up to this step, an action with `as: evidence` counts as an intervention.
        interventions: The keys of `observations` that were set rather than observed.
    """
    plain_actions = [name for name in mission.get("actions", {}) if name not in mission.get("effects", {})]

    def compute_state_weights(name, step, actions, states, previous_states):
        """Return {state: probability of that state and of the node's evidence}."""
        weights = get_conditional_distribution(mission, name, parameter_values, step, states, previous_states)
        if name in actions:
            is_evidence = mission["actions"][name].get("as") == "evidence" and step > last_completed_step
            weights = {actions[name]: weights.get(actions[name], 0.0) if is_evidence else 1.0}
        if (name, step) in observations:
            observed = observations[name, step]
            weights = {observed: 1.0 if (name, step) in interventions else weights.get(observed, 0.0)}
        return weights

    def enumerate_step(step, actions, previous_states, initial_weight):
        """Return each assignment of all nodes at `step` that has a positive weight, with that weight."""
        action_states = {name: actions.get(name, get_states(mission, name)[0]) for name in plain_actions}
        assignments = [(action_states, initial_weight)]
        for name in list_chance_nodes(mission):
            assignments = [
                (states | {name: state}, weight * factor)
                for states, weight in assignments
                for state, factor in compute_state_weights(name, step, actions, states, previous_states).items()
                if factor > 0
            ]
        return assignments

    forward_message = {((), (False,) * len(predicates)): 1.0}  # By the last step's states and the truth values.
    for step, actions in enumerate([{}, *steps]):
        next_message = defaultdict(float)
        for (previous_states, truth_values), previous_weight in forward_message.items():
            for states, weight in enumerate_step(step, actions, dict(previous_states), previous_weight):
                next_truth_values = _update_truth_values(predicates, truth_values, step, states)
                next_message[tuple(states.items()), next_truth_values] += weight
        forward_message = next_message
    distribution = defaultdict(float)
    for (_, truth_values), weight in forward_message.items():
        distribution[truth_values] += weight
    return distribution


def _update_truth_values(predicates, truth_values, step, states):
    """Return `truth_values` with the predicates of `step` evaluated on `states`."""
    return tuple(
        states[node] in allowed_states if predicate_step == step else truth_value
        for (node, allowed_states, predicate_step), truth_value in zip(predicates, truth_values, strict=True)
    )


class ParameterCase(NamedTuple):
    """One assignment of the parameters under which the evidence is possible."""

    parameter_values: dict
    weight: float  # Its prior probability times the likelihood of the evidence.
    distribution: dict  # {truth_values: conditional probability}


class ExactPosterior:
    """The joint posterior of the parameters and of some predicates under a plan.

    The arguments are those of `compute_joint_distribution`, and `observations` defaults to the mission's `observed`.
    A `payoff` is a function from truth values to a number.

    Attributes:
        cases: The parameter assignments that have a positive posterior.
        evidence_probability: The marginal likelihood of the evidence.
    """

    def __init__(self, mission, steps, predicates, observations=None, last_completed_step=0, interventions=()):
        if observations is None:
            observations = get_initial_observations(mission)
        self.cases = []
        for parameter_values, prior_probability in enumerate_parameter_values(mission):
            joint = compute_joint_distribution(
                mission, steps, parameter_values, predicates, observations, last_completed_step, interventions
            )
            likelihood = sum(joint.values())
            if likelihood:
                distribution = {truth_values: weight / likelihood for truth_values, weight in joint.items()}
                self.cases.append(ParameterCase(parameter_values, prior_probability * likelihood, distribution))
        self.evidence_probability = sum(case.weight for case in self.cases)

    def compute_values(self, payoff):
        """Return (expected payoff, posterior probability) for each parameter assignment."""
        values = []
        for case in self.cases:
            value = sum(probability * payoff(truth_values) for truth_values, probability in case.distribution.items())
            values.append((value, case.weight / self.evidence_probability))
        return values

    def compute_payoff_moments(self, payoff):
        """Return the mean and standard deviation, over the parameters, of the expected payoff."""
        return compute_mean_and_std(self.compute_values(payoff))

    def compute_probability(self, predicate_index):
        """Return the posterior probability of one predicate."""
        mean, _ = self.compute_payoff_moments(lambda truth_values: truth_values[predicate_index])
        return mean

    def compute_parameter_moments(self, prior):
        """Return the posterior mean and standard deviation of `prior`, which must be the mission's own object."""
        return compute_mean_and_std(
            [(case.parameter_values[id(prior), None], case.weight / self.evidence_probability) for case in self.cases]
        )


def make_payoff_function(mission, steps):
    """Return the plan's value as a function of truth values that start with those of the goals."""
    weights = [goal.get("weight", 1) for goal in mission["goals"] for _ in goal.get("at", [mission["horizon"]])]
    penalty = mission.get("cost_weight", 0) * compute_plan_cost(mission, steps)

    def compute_payoff(truth_values):
        goal_values = truth_values[: len(weights)]
        if mission.get("objective") == "sum":
            return sum(weight * holds for weight, holds in zip(weights, goal_values, strict=True)) - penalty
        return all(goal_values) - penalty

    return compute_payoff


def _get_amount(amounts, state):
    """Return a cost or demand, given as a number or by state."""
    return amounts.get(state, 0) if isinstance(amounts, dict) else amounts


def compute_plan_cost(mission, steps):
    """Return the total cost of a plan in which each action with schedules follows one or none."""
    total = 0
    for name, action in mission.get("actions", {}).items():
        starts = {step: actions[name] for step, actions in enumerate(steps, 1) if name in actions}
        if "schedules" in action and starts:
            schedules = action["schedules"].values()
            total += min(schedule.get("cost", 0) for schedule in schedules if schedule["at"] == list(starts))
        else:
            total += sum(_get_amount(action.get("cost", 0), state) for state in starts.values())
    return total


def _list_action_options(mission, name):
    """Return each {step: state} that the limits of the action `name` alone allow."""
    action = mission["actions"][name]
    sets_effect = name in mission.get("effects", {})
    states = get_states(mission, name) if sets_effect else get_states(mission, name)[1:]
    is_optional = not sets_effect or action.get("optional")
    if "schedules" in action:
        pairs = {(tuple(schedule["at"]), state) for schedule in action["schedules"].values() for state in states}
        options = [dict.fromkeys(start_steps, state) for start_steps, state in sorted(pairs)]
        return [*options, {}] if is_optional else options
    allowed_steps = action.get("at", range(1, mission["horizon"] + 1))
    options = [
        {step: state for step, state in zip(allowed_steps, sequence, strict=True) if state}
        for sequence in product([*states, None] if is_optional else states, repeat=len(allowed_steps))
    ]
    return [option for option in options if len(option) <= action.get("max_times", math.inf)]


def _satisfies_precedence(mission, starts_by_action):
    return all(
        min(starts_by_action[predecessor], default=math.inf) < min(starts)
        for name, starts in starts_by_action.items()
        for predecessor in mission["actions"][name].get("after", [])
        if starts
    )


def _satisfies_capacities(mission, actions):
    """Return whether the {action: state} of one step fits all resources."""
    for resource, capacity in mission.get("resources", {}).items():
        demands = {name: mission["actions"][name].get("uses", {}).get(resource, 0) for name in actions}
        if sum(_get_amount(demands[name], state) for name, state in actions.items()) > capacity:
            return False
    return True


def iterate_feasible_plans(mission):
    """Yield every plan that satisfies the actions' limits, the resources and the cost budget."""
    names = list(mission.get("actions", {}))
    for options in product(*(_list_action_options(mission, name) for name in names)):
        starts_by_action = dict(zip(names, options, strict=True))
        steps = [
            {name: starts[step] for name, starts in starts_by_action.items() if step in starts}
            for step in range(1, mission["horizon"] + 1)
        ]
        if (
            _satisfies_precedence(mission, starts_by_action)
            and all(_satisfies_capacities(mission, actions) for actions in steps)
            and compute_plan_cost(mission, steps) <= mission.get("budget", math.inf)
        ):
            yield steps


def compute_mean_and_std(weighted_values):
    """Return the mean and standard deviation of a list of (value, probability)."""
    mean = sum(value * weight for value, weight in weighted_values)
    return mean, math.sqrt(sum(weight * (value - mean) ** 2 for value, weight in weighted_values))


def compute_snr_decibels(mean, std):
    """Return the larger-the-better signal-to-noise ratio."""
    return -10 * math.log10((1 + 3 * std**2 / mean**2) / mean**2) if mean > _MIN_SNR_MEAN else -math.inf


def compute_discrete_cvar(weighted_values, alpha):
    """Return the mean of the lower tail of mass `alpha` of a list of (value, probability)."""
    total = 0.0
    remaining_mass = alpha
    for value, weight in sorted(weighted_values):
        tail_weight = min(weight, remaining_mass)
        total += value * tail_weight
        remaining_mass -= tail_weight
    return total / alpha
