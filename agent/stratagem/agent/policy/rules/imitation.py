"""Fits a decision list to a policy's decisions by sequential covering (Rivest's decision lists; CN2).

Each rule is the conjunction, grown greedily, that predicts the most starts that earlier rules have not, less a penalty
for each start that the policy did not make. The result is only a starting point for `search`, which also finds the
rules of integer actions.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from stratagem.agent.policy.rules.demonstrations import Demonstrations
from stratagem.agent.policy.rules.language import (
    MAX_CONDITION_COUNT,
    THRESHOLD_TOLERANCE,
    ActionTemplate,
    Condition,
    Feature,
    Rule,
    Rules,
)
from stratagem.agent.policy.rules.vocabulary import Vocabulary
from stratagem.agent.runtime.arrays import Bools, Floats, Ints
from stratagem.agent.runtime.budget import ComputeBudget

_MAX_TEMPLATE_COUNT = 24  # Those that the policy starts most often are fitted.
_MAX_TABLE_SIZE = 1_000_000  # Decisions times members times features, for one template.
_EXCUSED_PENALTY = 0.5  # For all the members together that the policy omitted for lack of capacity.
_CONDITION_COST = 0.4  # In correct starts.
_ERROR_PENALTY = 1.5  # For a wrong start, in correct starts.
_MIN_WEIGHT = 1e-9


class _Split(NamedTuple):
    """A condition with its information gain."""

    gain: float
    condition: Condition


class _FittedRule(NamedTuple):
    """A rule with its score, and where [decision, member] it fires."""

    score: float
    rule: Rule
    is_firing: Bools


class _TemplateData:
    """The discretized features of the rules that start one template.

    Attributes:
        action: The template.
        commands: [member] the index of its command.
    """

    def __init__(self, action: ActionTemplate, commands: Ints, features: list[Feature], values: list[Floats]) -> None:
        self.action = action
        self.commands = commands
        self._features = features
        # A feature has one bin for each threshold, with the values up to it, and a last one for the greater values.
        self._bins = [  # [feature][decision, member]
            np.searchsorted(feature.thresholds, feature_values - THRESHOLD_TOLERANCE)
            for feature, feature_values in zip(features, values, strict=True)
        ]

    def grow_rule(self, is_started: Bools, errors: Floats, is_open: Bools) -> _FittedRule:
        """Add conditions by FOIL's information gain, and return the rule at the stage with the highest score.

        Args:
            is_started: [decision, member] where the rule should fire. Each such entry scores 1.
            errors: [decision, member] the penalty for firing.
            is_open: [decision, member] where the rule can fire.
        """
        stages = []
        rule = Rule(self.action, tuple(range(len(self.commands))))
        is_firing = is_open
        while True:
            labels = is_started[is_firing]
            penalties = errors[is_firing]
            stages.append(
                _FittedRule(
                    float(labels.sum() - penalties.sum()) - _CONDITION_COST * len(rule.conditions), rule, is_firing
                )
            )
            if len(rule.conditions) == MAX_CONDITION_COUNT or not (self._features and labels.any() and penalties.any()):
                return max(stages, key=lambda stage: stage.score)
            splits = [self._find_split(index, labels, penalties, is_firing) for index in range(len(self._features))]
            index = max(range(len(splits)), key=lambda index: splits[index].gain)
            condition = splits[index].condition
            rule = rule._replace(conditions=(*rule.conditions, condition))
            is_firing = is_firing & ((self._bins[index] > condition.threshold_index) == condition.is_above)

    def _find_split(self, index: int, labels: Bools, penalties: Floats, is_firing: Bools) -> _Split:
        """Return the best condition on one feature, given the `labels` and the `penalties` where `is_firing` holds."""
        feature = self._features[index]
        bins = self._bins[index][is_firing]

        def sum_sides(weights: Bools | Floats) -> Floats:
            totals = np.bincount(bins, weights, len(feature.thresholds) + 1).cumsum()
            return np.stack((totals[:-1], totals[-1] - totals[:-1]))  # [is above, threshold]

        positives = sum_sides(labels)
        precisions = positives / (positives + sum_sides(penalties)).clip(_MIN_WEIGHT)
        gains = xlogy(positives, precisions * (1 + penalties.sum() / labels.sum()))
        is_above, threshold_index = np.unravel_index(gains.argmax(), gains.shape)
        return _Split(float(gains.max()), Condition(feature, int(threshold_index), bool(is_above)))


class RuleImitator:
    """Fits lists to the decisions of a policy.

    Args:
        vocabulary: The templates and the features.
        demonstrations: The decisions.
        is_general: Whether to omit what overfits few episodes: the step, and rules for one member of a family.
    """

    def __init__(self, vocabulary: Vocabulary, demonstrations: Demonstrations, *, is_general: bool) -> None:
        self._is_started = demonstrations.is_started
        index_by_command = {command: index for index, command in enumerate(vocabulary.commands)}
        index_by_quantity = {quantity: index for index, quantity in enumerate(vocabulary.quantities)}
        family_commands = {row for action in vocabulary.actions if action.members for row in action.commands}
        commands_by_action = {
            action: np.array([index_by_command[command] for (command,) in action.commands])
            for action in vocabulary.actions
            if not action.amounts and (action.members or not is_general or action.commands[0] not in family_commands)
        }
        start_counts = {action: self._is_started[:, commands].sum() for action, commands in commands_by_action.items()}
        frequent_actions = sorted(filter(start_counts.get, start_counts), key=lambda action: -start_counts[action])
        self._templates = []
        for action in frequent_actions[:_MAX_TEMPLATE_COUNT]:
            members = range(len(action.commands))
            features, probabilities = vocabulary.get_features(action)
            feature_count = _MAX_TABLE_SIZE // (len(self._is_started) * len(members))
            features = [features[index] for index in sorted(np.argsort(-probabilities, kind="stable")[:feature_count])]
            features = [feature for feature in features if feature.quantities[0] or not is_general]
            values = [
                demonstrations.values[:, [index_by_quantity[feature.get_quantity(member)] for member in members]]
                for feature in features
            ]
            self._templates.append(_TemplateData(action, commands_by_action[action], features, values))

    def fit_rules(self, max_rule_count: int, budget: ComputeBudget) -> Rules:
        """Return up to `max_rule_count` rules, or those that were found before `budget` ended."""
        start_counts = self._is_started.sum(axis=1)  # [decision]
        concurrency = start_counts.max(initial=0)  # It stands for the limits.
        is_fired = np.zeros_like(self._is_started)
        rules: Rules = ()
        while self._templates and len(rules) < max_rule_count and not budget.is_past_time_fraction(1.0):
            has_capacity = is_fired.sum(axis=1, keepdims=True) < concurrency
            fitted_rules = []
            for template in self._templates:
                is_started = self._is_started[:, template.commands]
                # Where the policy used all capacity on other members, it may have omitted this one for that reason.
                is_excused = is_started.any(axis=1) & (start_counts == concurrency)
                penalties = np.where(is_excused, _EXCUSED_PENALTY / len(template.commands), _ERROR_PENALTY)
                is_open = has_capacity & ~is_fired[:, template.commands]
                fitted_rules.append(
                    template.grow_rule(is_started, np.where(is_started, 0.0, penalties[:, None]), is_open)
                )
            index = max(range(len(fitted_rules)), key=lambda index: fitted_rules[index].score)
            if fitted_rules[index].score <= 0:
                break
            rules += (fitted_rules[index].rule,)
            is_fired[:, self._templates[index].commands] |= fitted_rules[index].is_firing
        return rules
