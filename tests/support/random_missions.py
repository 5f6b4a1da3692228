"""A seeded generator of small missions that mix all core constructs, in the normal form of `enumeration_oracle`.

Tests rely on what particular seeds give, so the order of the calls to the random generator must not change.
"""

import math
import random

from tests.support.enumeration_oracle import BOOLEAN_STATES, get_states, iterate_feasible_plans, list_chance_nodes

_EFFECT_NAMES = ["spark", "fire", "damage"]  # Parents first.
_MAX_HORIZON = 3


def generate_mission(seed, prior_count=2):
    """Return the mission of `seed` as a dictionary, with at most `prior_count` priors."""
    generator = _MissionGenerator(seed, prior_count)
    generator.add_actions()
    generator.add_chance_nodes()
    generator.add_effect_setter()
    generator.add_observation()
    generator.add_objective()
    return generator.mission


def sample_feasible_plan(mission, seed):
    """Return a uniformly random feasible plan; None if there is none."""
    plans = list(iterate_feasible_plans(mission))
    return random.Random(seed).choice(plans) if plans else None


class _MissionGenerator:
    """Fills `mission` in stages. The `add_` methods change it, and the `_sample_` methods return a part."""

    def __init__(self, seed, prior_count):
        self._rng = random.Random(seed)
        self._remaining_prior_count = prior_count
        self.mission = {"horizon": self._rng.randint(1, _MAX_HORIZON), "actions": {}, "events": {}, "effects": {}}
        if prior_count and self._rng.random() < 0.6:
            self.mission["parameters"] = {"rate": self._sample_prior(BOOLEAN_STATES)}

    def add_actions(self):
        """Add the actions `push` and `aid`, and optionally a resource and a cost budget."""
        self.mission |= self._include_randomly(0.4, resources={"crews": self._rng.randint(1, 2)})
        self.mission |= self._include_randomly(0.4, budget=self._rng.randint(1, 6))
        actions = self.mission["actions"]
        for name in ("push", "aid"):
            declaration = self._sample_declaration()
            start_states = declaration.get("states", BOOLEAN_STATES)[1:]
            actions[name] = declaration | self._sample_action_limits(name, start_states, list(actions))

    def add_chance_nodes(self):
        """Add the event `wind` and the effects."""
        event = self._sample_declaration()
        event["p"] = self._sample_probability(event.get("states", BOOLEAN_STATES))
        self.mission["events"]["wind"] = event | self._include_randomly(0.3, at=self._sample_steps())
        self.mission["effects"] = {name: self._sample_declaration() for name in _EFFECT_NAMES}
        for index, name in enumerate(_EFFECT_NAMES):
            self._define_effect(name, [*self.mission["actions"], "wind", *_EFFECT_NAMES[:index]])

    def add_effect_setter(self):
        """Optionally add an action that sets an effect."""
        if self._rng.random() < 0.4:
            name = self._rng.choice(_EFFECT_NAMES[:2])
            action = self._sample_action_limits(name, get_states(self.mission, name), [])
            action |= self._include_randomly(0.7, optional=True)
            action |= self._include_randomly(0.5, **{"as": "evidence"})
            if "schedules" not in action:
                action["at"] = self._sample_steps()[:1]
            self.mission["actions"][name] = action

    def add_observation(self):
        """Optionally add evidence at step 1."""
        if self._rng.random() < 0.3:
            name = self._rng.choice(list_chance_nodes(self.mission))
            self.mission["observed"] = {name: self._rng.choice(get_states(self.mission, name))}

    def add_objective(self):
        """Add the goals, and optionally a constraint, weights, a criterion and a tolerance."""
        rng = self._rng
        mission = self.mission
        goal_nodes = ["damage", *rng.sample(["fire", "spark", "push"], rng.randint(0, 1))]
        mission["goals"] = [self._sample_predicate(name) for name in goal_nodes]
        if rng.random() < 0.3:
            bounds = rng.choice([{"min": 0.3}, {"max": 0.6}, {"min": 0.1, "max": 0.9}])
            mission["constraints"] = [self._sample_predicate(rng.choice(_EFFECT_NAMES)) | bounds]
        criteria = [None, "mean", {"cvar": 0.3}]
        if rng.random() < 0.4:
            mission["objective"] = "sum"
            mission |= self._include_randomly(0.5, cost_weight=0.05)
            for goal in mission["goals"]:
                goal["weight"] = rng.choice([1, 2, -1])
        else:
            criteria += ["snr", "weighted_snr"]
        criterion = rng.choice(criteria)
        if criterion:
            mission["criterion"] = criterion
        mission |= self._include_randomly(0.2, tolerance=0.05)

    def _include_randomly(self, probability, **entries):
        """Return `entries` with `probability`, and otherwise {}."""
        return entries if self._rng.random() < probability else {}

    def _sample_steps(self):
        horizon = self.mission["horizon"]
        return sorted(self._rng.sample(range(1, horizon + 1), self._rng.randint(1, horizon)))

    def _sample_declaration(self):
        """Return a node's entry with only its `states`, or with the default ones."""
        declarations = [{}, {"states": ["low", "mid", "high"]}, {"states": ["true", "false"]}]
        return self._rng.choices(declarations, weights=[6, 3, 1])[0]

    def _sample_state_subset(self, name):
        """Return a nonempty proper subset of the states of a node or of `prev.NAME`."""
        states = get_states(self.mission, name.removeprefix("prev."))
        return self._rng.sample(states, self._rng.randint(1, len(states) - 1))

    def _sample_predicate(self, name):
        predicate = {"node": name, "is": self._sample_state_subset(name)}
        return predicate | self._include_randomly(0.4, at=self._sample_steps()[:2])

    def _sample_constant(self, states):
        """Return a known distribution over `states`, which may be deterministic."""
        rng = self._rng
        if len(states) == 2:
            return rng.choice([0, 1]) if rng.random() < 0.2 else round(rng.uniform(0.05, 0.95), 2)
        weights = [rng.choice([0, 1, 2, 5]) for _ in states]
        weights[rng.randrange(len(states))] += 1
        return {state: weight / sum(weights) for state, weight in zip(states, weights, strict=True) if weight}

    def _sample_prior(self, states):
        self._remaining_prior_count -= 1
        # Enumeration is exponential in the number of steps of a redrawn prior.
        can_redraw = self.mission["horizon"] < _MAX_HORIZON and self._remaining_prior_count == 0
        redraw = self._include_randomly(0.25 if can_redraw else 0, redraw=True)
        experts = [self._sample_constant(states), self._sample_constant(states)]
        return {"experts": experts, **self._include_randomly(0.5, weights=[1, 3]), **redraw}

    def _sample_probability(self, states):
        """Return the named parameter, an inline prior or a constant."""
        if len(states) == 2 and "parameters" in self.mission and self._rng.random() < 0.25:
            return "rate"
        if self._remaining_prior_count > 0 and self._rng.random() < 0.15:
            return self._sample_prior(states)
        return self._sample_constant(states)

    def _sample_action_limits(self, name, start_states, earlier_actions):
        """Return an action's timing, cost, resource and precedence keys."""
        rng = self._rng
        action = {}
        if rng.random() < 0.3:
            action["schedules"] = {
                f"way_{index}": {"at": self._sample_steps(), "cost": rng.randint(0, 3)} for index in range(2)
            }
        else:
            is_by_state = rng.random() < 0.4
            action["cost"] = {state: rng.randint(0, 3) for state in start_states} if is_by_state else rng.randint(0, 2)
            action |= self._include_randomly(0.5, at=self._sample_steps())
            if name not in self.mission["effects"]:
                action |= self._include_randomly(0.4, max_times=rng.randint(1, 2))
        if "resources" in self.mission:
            action |= self._include_randomly(0.7, uses={"crews": rng.choice([1, {start_states[-1]: 2}])})
        return action | self._include_randomly(0.2 if earlier_actions else 0, after=earlier_actions[:1])

    def _define_effect(self, name, earlier_nodes):
        """Give the effect `name` a table, rules or a noisy-OR, with at least one parent among `earlier_nodes`."""
        rng = self._rng
        effect = self.mission["effects"][name]
        states = effect.get("states", BOOLEAN_STATES)
        lagged_nodes = [f"prev.{node}" for node in (name, *list_chance_nodes(self.mission), earlier_nodes[0])]
        first_parent = rng.choice(earlier_nodes)
        parents = list(dict.fromkeys([first_parent, *rng.sample(earlier_nodes + lagged_nodes, rng.randint(1, 2))]))
        state_counts = [len(get_states(self.mission, parent.removeprefix("prev."))) for parent in parents]
        form = rng.choice(["table", "rules", "noisy_or"])
        if form == "noisy_or" and max(*state_counts, len(states)) == 2:
            causes = {parent: self._sample_probability(states) for parent in parents}
            effect["noisy_or"] = {"causes": causes, **self._include_randomly(0.5, leak=0.1)}
        elif form == "table":
            effect["parents"] = parents
            effect["table"] = [self._sample_probability(states) for _ in range(math.prod(state_counts))]
        else:
            effect["rules"] = [self._sample_rule(parents, states) for _ in range(rng.randint(1, 3))]
            effect["rules"].append({"p": self._sample_probability(states)})
        if rng.random() < 0.4:
            effect["initial"] = rng.choice([rng.choice(states), self._sample_constant(states)])

    def _sample_rule(self, parents, states):
        tested_parents = self._rng.sample(parents, self._rng.randint(1, len(parents)))
        conditions = {parent: self._sample_state_subset(parent) for parent in tested_parents}
        rule = {"if": conditions, "p": self._sample_probability(states)}
        return rule | self._include_randomly(0.2, at=self._sample_steps())
