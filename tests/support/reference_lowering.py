"""A reference implementation of the short forms, and a seeded generator of missions that use them.

`lower_mission` rewrites a mission in the core language, which `enumeration_oracle` can evaluate. It has no code in
common with the product, and deliberately uses other encodings: an age counter for a duration, a hidden date for `once`,
and one rule for each combination of a count. `ReferencePlanChecker` checks the limits on plans, which it drops.

Tests rely on what particular seeds give, so the order of the calls to the random generator must not change.
"""

import math
import random
from itertools import product

from tests.support.enumeration_oracle import BOOLEAN_STATES, get_states

CONSTRUCTS = ["requires", "duration", "stock", "by_step", "once", "deadline", "keep", "count", "seen"]

_HORIZON = 3
_COUNT_KEYS = ("at_least", "at_most", "of")


def generate_short_form_mission(seed, constructs):
    """Return the mission of `seed` as a dictionary. Of the short forms, it uses only some of `constructs`."""
    generator = _MissionGenerator(seed, constructs)
    generator.add_resources()
    generator.add_nodes()
    generator.add_objective()
    return generator.mission


class _MissionGenerator:
    """Fills `mission` in stages. The `add_` methods change it, and the `_sample_` methods return a part."""

    def __init__(self, seed, constructs):
        self._rng = random.Random(seed)
        self._constructs = constructs
        self.mission = {"horizon": _HORIZON, "actions": {}, "events": {}, "effects": {}}
        self.mission["parameters"] = {"rate": {"experts": [0.25, 0.8]}}

    def add_resources(self):
        """Add the renewable `crews`, and optionally the stock `parts`."""
        rng = self._rng
        resources = {"crews": {"by_step": rng.sample([0, 1, 2, 3], 2)} if self._should_use("by_step") else 3}
        if self._should_use("stock", probability=1):
            resources["parts"] = {"stock": rng.randint(0, 3), "deliveries": {rng.randint(1, 3): 2}}
        self.mission["resources"] = resources

    def add_nodes(self):
        """Add the actions `push` and `aid`, the event `wind`, and the effects `spark` and `fire`."""
        self.mission["actions"] = {"push": self._sample_declaration(), "aid": {}}
        self.mission["effects"] = {"spark": self._sample_declaration(), "fire": {}}
        wind = self._sample_declaration()
        self.mission["events"]["wind"] = wind
        if self._should_use("once", probability=0.9):
            wind["once"] = self._sample_steps()
            wind["p"] = self._sample_stationary_probability(self._get_states("wind"))
        else:
            wind["p"] = self._sample_probability(self._get_states("wind"))
        self._define_action("push", [])
        self._define_action("aid", ["push"])
        self._define_effect("spark", [])
        self._define_effect("fire", ["spark"])

    def add_objective(self):
        """Add two goals under the mean criterion."""
        candidates = ["spark", "spark", "aid", "wind"]
        if "duration" in self._constructs:
            candidates.append("finished.push")
        second_node = self._rng.choice(candidates)
        self.mission["goals"] = [self._sample_goal("fire"), self._sample_goal(second_node)]
        self.mission |= self._rng.choice([{}, {"objective": "sum", "cost_weight": 0.02}])
        self.mission |= {"criterion": "mean", "tolerance": 0}

    def _should_use(self, construct, probability=0.75):
        return construct in self._constructs and self._rng.random() < probability

    def _get_states(self, parent):
        name = parent.removeprefix("prev.")
        return BOOLEAN_STATES if name.startswith("finished.") else get_states(self.mission, name)

    def _sample_steps(self):
        return sorted(self._rng.sample(range(1, _HORIZON + 1), self._rng.randint(1, _HORIZON)))

    def _sample_declaration(self):
        """Return a node's entry with only its `states`, or with the default ones."""
        return {"states": ["low", "mid", "high"]} if self._rng.random() < 0.3 else {}

    def _sample_all_states_but_one(self, parent):
        states = self._get_states(parent)
        return self._rng.sample(states, len(states) - 1)

    def _sample_stationary_probability(self, states):
        if len(states) == 2:
            return self._rng.choice([0, 1, "rate", *(round(self._rng.uniform(0.1, 0.9), 2) for _ in range(4))])
        weights = [self._rng.randint(1, 4) for _ in states]
        return {state: weight / sum(weights) for state, weight in zip(states, weights, strict=True)}

    def _sample_probability(self, states):
        if self._should_use("by_step", probability=0.5):
            return {"by_step": [self._sample_stationary_probability(states) for _ in range(self._rng.randint(1, 4))]}
        return self._sample_stationary_probability(states)

    def _sample_conditions(self, parents):
        """Return a condition on some of `parents`, which may be or include a count."""
        rng = self._rng
        tested_parents = rng.sample(parents, rng.randint(1, 2))
        conditions = {parent: self._sample_all_states_but_one(parent) for parent in tested_parents}
        boolean_parents = [parent for parent in parents if self._get_states(parent) == BOOLEAN_STATES]
        if len(boolean_parents) < 2 or not self._should_use("count", probability=0.6):
            return conditions
        counted_parents = rng.sample(boolean_parents, rng.randint(2, min(3, len(boolean_parents))))
        bound_keys = rng.choice([["at_least"], ["at_least"], ["at_most"], ["at_least", "at_most"]])
        bounds = sorted(rng.randint(0, len(counted_parents)) for _ in bound_keys)
        count = dict(zip(bound_keys, bounds, strict=True)) | {"of": counted_parents}
        return conditions | count if rng.random() < 0.3 else count

    def _sample_outcome(self, states):
        """Return the `p`, `is` or `keep` of a rule."""
        if self._should_use("keep", probability=0.6):
            return self._rng.choice([{"keep": True}, {"is": self._rng.choice(states)}])
        return {"p": self._sample_probability(states)}

    def _sample_goal(self, name):
        timing = {}
        if self._should_use("deadline"):
            timing = self._rng.choice([{"by": self._rng.randint(1, _HORIZON)}, {"during": self._sample_steps()}])
        return {"node": name, "is": self._sample_all_states_but_one(name), **timing}

    def _define_action(self, name, earlier_actions):
        rng = self._rng
        action = self.mission["actions"][name]
        action["cost"] = rng.randint(0, 2)
        action["uses"] = {resource: rng.randint(1, 2) for resource in self.mission["resources"] if rng.random() < 0.7}
        if self._should_use("duration"):
            by_state = {state: rng.randint(1, 3) for state in self._get_states(name)[1:]}
            action["duration"] = rng.choice([2, 2, 3, 4, by_state])
        if self._should_use("requires"):
            parents = ["wind", "prev.spark", "prev.fire", f"prev.{name}", *earlier_actions]
            action["requires"] = self._sample_conditions(parents)
        if rng.random() < 0.25:
            action["max_times"] = rng.randint(1, 2)
        if earlier_actions and rng.random() < 0.3:
            action["after"] = earlier_actions

    def _define_effect(self, name, earlier_effects):
        effect = self.mission["effects"][name]
        states = self._get_states(name)
        parents = ["push", "aid", "wind", "prev.push", f"prev.{name}", *earlier_effects]
        if "duration" in self._constructs:
            parents += ["finished.push", "finished.aid", "prev.finished.aid"]
        effect["rules"] = [{"if": self._sample_conditions(parents), **self._sample_outcome(states)} for _ in range(3)]
        effect["rules"].append(self._sample_outcome(states))
        effect["initial"] = self._rng.choice(states)
        if self._should_use("seen"):
            condition = self._sample_conditions(parents)
            effect["seen"] = {"when": condition, "accuracy": self._rng.choice([0.7, 0.9, 1, "rate"])}


def lower_mission(mission):
    """Return a generated mission in the core language, without its limits on plans.

    A noisy observation of the effect X becomes the effect `X_report`.
    """
    lowering = _ReferenceLowering(mission)
    for name, event in mission["events"].items():
        lowering.lower_event(name, event)
    actions = {name: lowering.lower_action(name, action) for name, action in mission["actions"].items()}
    for name, effect in mission["effects"].items():
        lowering.lower_effect(name, effect)
    goals = [lowering.lower_goal(index, goal) for index, goal in enumerate(mission["goals"])]
    return mission | {"actions": actions, "events": {}, "effects": lowering.effects, "goals": goals, "resources": {}}


def lower_plan(mission, steps):
    """Return a plan of `mission` as one of `lower_mission(mission)`, in which an abort is the state `stop`."""
    return [
        {name: "stop" if state == get_states(mission, name)[0] else state for name, state in actions.items()}
        for actions in steps
    ]


def list_all_plans(mission):
    """Return every plan without aborts, feasible or not."""
    joint_actions = [{}]
    for name in mission["actions"]:
        choices = [{}, *({name: state} for state in get_states(mission, name)[1:])]
        joint_actions = [joint_action | choice for joint_action in joint_actions for choice in choices]
    return [list(steps) for steps in product(joint_actions, repeat=mission["horizon"])]


def _get_duration(action, state):
    duration = action.get("duration", 1)
    return duration[state] if isinstance(duration, dict) else duration


def _get_value_at_step(value, step):
    """Return the entry of a `by_step` for `step`, or any other value unchanged."""
    return value["by_step"][:step][-1] if isinstance(value, dict) and "by_step" in value else value


class _ReferenceLowering:
    """Accumulates the `effects` of the core mission, with parents first.

    The progress of the action X is the effect `X_age`, whose states are "off" and a state's name followed by an age.
    """

    def __init__(self, mission):
        self._mission = mission
        self._steps = list(range(1, mission["horizon"] + 1))
        self.effects = {}

    def lower_event(self, name, event):
        """Add an effect for an event. With `once`, two constant hidden effects hold its state and its date."""
        states = get_states(self._mission, name)
        if "once" not in event:
            self.effects[name] = {"states": states, "rules": list(self._lower_rule(name, {"p": event["p"]}))}
            return
        days = [f"day{step}" for step in event["once"]]
        self._add_constant_effect(f"{name}_kind", states, event["p"])
        self._add_constant_effect(f"{name}_day", [*days, "x"], dict.fromkeys(days, 1 / len(days)))
        rules = [
            {"if": {f"{name}_day": [f"day{step}"], f"{name}_kind": [state]}, "p": {state: 1}, "at": [step]}
            for step in event["once"]
            for state in states
        ]
        self.effects[name] = {"states": states, "rules": [*rules, {"p": {states[0]: 1}}]}

    def lower_action(self, name, action):
        """Add the age counter of an action, and return its core entry."""
        start_states = get_states(self._mission, name)[1:]
        predecessors_done = {}
        for predecessor in action.get("after", []):
            if "requires" in self._mission["actions"][predecessor]:  # It may be a no-op, so the plan is not enough.
                rules = [{"if": term, "p": 1} for term in self._expand_condition({f"finished.{predecessor}": ["true"]})]
                rules += [{"if": {f"prev.{predecessor}_done": ["true"]}, "p": 1}, {"p": 0}]
                self.effects[f"{predecessor}_done"] = {"rules": rules}
                predecessors_done[f"prev.{predecessor}_done"] = ["true"]
        start_rules = [
            {"if": term | predecessors_done | {name: [state]}, "p": {f"{state}1": 1}}
            for state in start_states
            for term in self._expand_condition(action.get("requires", {}))
        ]
        ages = self._list_ages(name)
        aging_rules = [
            {"if": {name: ["idle"], f"prev.{name}_age": [f"{state}{age - 1}"]}, "p": {f"{state}{age}": 1}}
            for state, age in ages
            if age > 1
        ]
        self.effects[f"{name}_age"] = {
            "states": ["off", *(f"{state}{age}" for state, age in ages)],
            "rules": [*start_rules, *aging_rules, {"p": {"off": 1}}],
        }
        return {"states": ["idle", *start_states, "stop"], "cost": dict.fromkeys(start_states, action["cost"])}

    def lower_effect(self, name, effect):
        """Add an effect, and its noisy observation if it has one."""
        states = get_states(self._mission, name)
        rules = [core_rule for rule in effect["rules"] for core_rule in self._lower_rule(name, rule)]
        self.effects[name] = {"states": states, "initial": effect["initial"], "rules": rules}
        if "seen" in effect:
            self.effects[f"{name}_right"] = {"rules": [{"p": effect["seen"]["accuracy"]}]}
            report_rules = [{"if": {name: [state], f"{name}_right": ["true"]}, "p": {state: 1}} for state in states]
            for state in states:
                errors = {other: 1 / (len(states) - 1) for other in states if other != state}
                report_rules.append({"if": {name: [state]}, "p": errors})
            self.effects[f"{name}_report"] = {"states": states, "rules": report_rules}

    def lower_goal(self, index, goal):
        """Return the core entry of a goal, and add the effect that tracks its `by` or `during`."""
        node, states = self._lower_literal(goal["node"], goal["is"])
        holds = {node: sorted(states)}
        name = f"goal_{index}"
        if "by" in goal:
            rules = [{"if": {f"prev.{name}": ["true"]}, "p": 1}, {"if": holds, "p": 1, "at": self._steps[: goal["by"]]}]
            self.effects[name] = {"rules": [*rules, {"p": 0}]}
        elif "during" in goal:
            rules = [{"if": {f"prev.{name}": ["false"]}, "p": 0}, {"if": holds, "p": 1}, {"p": 0, "at": goal["during"]}]
            self.effects[name] = {"initial": "true", "rules": [*rules, {"p": 1}]}
        else:
            return {"node": node, "is": sorted(states)}
        return {"node": name, "is": ["true"]}

    def _add_constant_effect(self, name, states, distribution):
        """Add an effect that is sampled at step 1 and then keeps its state."""
        keep_rules = [{"if": {f"prev.{name}": [state]}, "p": {state: 1}} for state in states]
        self.effects[name] = {"states": states, "rules": [{"p": distribution, "at": [1]}, *keep_rules]}

    def _list_ages(self, name):
        """Return each (state, age) that an execution of the action `name` passes through."""
        action = self._mission["actions"][name]
        start_states = get_states(self._mission, name)[1:]
        return [(state, age) for state in start_states for age in range(1, _get_duration(action, state) + 1)]

    def _lower_literal(self, parent, states):
        """Return the core parent and the set of its states that mean that `parent` is in one of `states`."""
        unlagged_name = parent.removeprefix("prev.")
        name = unlagged_name.removeprefix("finished.")
        if name not in self._mission["actions"]:
            return parent, set(states)
        if name == unlagged_name:
            meanings = {f"{state}{age}": state for state, age in self._list_ages(name)}
            meanings["off"] = get_states(self._mission, name)[0]
        else:
            action = self._mission["actions"][name]
            meanings = {
                f"{state}{age}": "true" if age == _get_duration(action, state) else "false"
                for state, age in self._list_ages(name)
            }
            meanings["off"] = "false"
        prefix = parent.removesuffix(unlagged_name)
        return f"{prefix}{name}_age", {age_state for age_state, meaning in meanings.items() if meaning in states}

    def _expand_condition(self, conditions):
        """Yield the terms of a condition's disjunctive normal form, as core conditions."""
        literals = [(parent, states) for parent, states in conditions.items() if parent not in _COUNT_KEYS]
        counted_parents = conditions.get("of", [])
        for assignment in product(BOOLEAN_STATES, repeat=len(counted_parents)):
            if conditions.get("at_least", 0) <= assignment.count("true") <= conditions.get("at_most", math.inf):
                count_literals = [(parent, [state]) for parent, state in zip(counted_parents, assignment, strict=True)]
                term = {}
                for literal in literals + count_literals:
                    parent, states = self._lower_literal(*literal)
                    term[parent] = term.get(parent, states) & states
                if all(term.values()):
                    yield {parent: sorted(states) for parent, states in term.items()}

    def _lower_rule(self, name, rule):
        """Yield the core rules for one rule of the node `name`."""
        for term in self._expand_condition(rule.get("if", {})):
            if "is" in rule:
                yield {"if": term, "p": {rule["is"]: 1}}
            elif "p" in rule:
                for step in self._steps:
                    yield {"if": term, "p": _get_value_at_step(rule["p"], step), "at": [step]}
            else:
                for state in term.get(f"prev.{name}", get_states(self._mission, name)):
                    yield {"if": term | {f"prev.{name}": [state]}, "p": {state: 1}}


class ReferencePlanChecker:
    """Simulates the resources and action limits of a generated mission along a plan, or along a prefix of one.

    Attributes:
        violations: The field paths of the limits that the steps violate.
        in_progress: By action, {"state", "started", "ends"} of each execution that continues after the steps.
        stock: The remainder of each stock, including the deliveries of the next step.
    """

    def __init__(self, mission, steps):
        self._mission = mission
        self._finished_actions = set()
        self._start_counts = dict.fromkeys(mission["actions"], 0)
        self.violations = set()
        self.in_progress = {}
        self.stock = {
            name: supply["stock"]
            for name, supply in mission["resources"].items()
            if isinstance(supply, dict) and "stock" in supply
        }
        for step, actions in enumerate(steps, 1):
            self._add_deliveries(step)
            for name, state in actions.items():
                self._apply_command(name, state, step)
            self._check_resources(step)
            self._finish_actions(step)
        if len(steps) < mission["horizon"]:
            self._add_deliveries(len(steps) + 1)

    def _add_deliveries(self, step):
        for name in self.stock:
            self.stock[name] += self._mission["resources"][name]["deliveries"].get(step, 0)

    def _apply_command(self, name, state, step):
        """Start the action `name`, or abort it if `state` is its idle state."""
        interrupted = self.in_progress.pop(name, None)
        if state == get_states(self._mission, name)[0]:
            return
        action = self._mission["actions"][name]
        self.in_progress[name] = {"state": state, "started": step, "ends": step + _get_duration(action, state) - 1}
        self._start_counts[name] += 1
        if interrupted:
            self.violations.add(f"actions.{name}.duration")
        if self._start_counts[name] > action.get("max_times", math.inf):
            self.violations.add(f"actions.{name}.max_times")
        if not self._finished_actions.issuperset(action.get("after", [])):
            self.violations.add(f"actions.{name}.after")
        for resource in self.stock:
            self.stock[resource] -= action["uses"].get(resource, 0)

    def _check_resources(self, step):
        self.violations |= {f"resources.{name}" for name, remainder in self.stock.items() if remainder < 0}
        crew_demand = sum(self._mission["actions"][name]["uses"].get("crews", 0) for name in self.in_progress)
        if crew_demand > _get_value_at_step(self._mission["resources"]["crews"], step):
            self.violations.add("resources.crews")

    def _finish_actions(self, step):
        for name in [name for name, execution in self.in_progress.items() if execution["ends"] == step]:
            self._finished_actions.add(name)
            del self.in_progress[name]
