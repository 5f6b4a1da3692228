"""The moves of the local search over decision lists."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from stratagem.agent.policy.rules.language import (
    MAX_CONDITION_COUNT,
    ActionTemplate,
    Condition,
    Feature,
    Priority,
    Rule,
    Rules,
)
from stratagem.agent.policy.rules.vocabulary import Vocabulary
from stratagem.agent.runtime.arrays import Floats

_CONDITION_COUNT_PROBABILITIES = (0.2, 0.6, 0.2)  # For a new rule with 0, 1 and 2 conditions.
_LEVEL_PROBABILITY = 0.8  # That a new rule for an integer action has a level.
_REFILL_PROBABILITY = 0.7  # That a level is ordered up to, and not drawn down to.
_PRIORITY_PROBABILITY = 0.15  # That a new rule for a family has a priority.
_SECOND_MOVE_PROBABILITY = 0.2
_SHIFT_SUCCESS_PROBABILITY = 0.45  # Of the geometric distribution of a shift's length.
_LONG_SHIFT_PROBABILITY = 0.15  # That a shift goes to a uniformly random index.
_MAX_ATTEMPT_COUNT = 20


class RuleMutator:
    """Proposes random neighbors of a decision list with at most `max_rule_count` rules."""

    def __init__(self, vocabulary: Vocabulary, max_rule_count: int, rng: np.random.Generator) -> None:
        self._vocabulary = vocabulary
        self._max_rule_count = max_rule_count
        self._rng = rng
        list_moves = {
            self._add_rule: 5,
            self._split_rule: 1,
            self._replace_rule: 1,
            self._drop_rule: 1,
            self._move_rule: 1,
        }
        rule_moves = {
            self._shift_threshold: 6,
            self._add_condition: 3,
            self._replace_condition: 2,
            self._drop_condition: 1,
            self._change_amount: 5,
            self._change_priority: 1.5,
            self._change_members: 4,
        }
        self._moves = [*list_moves, *map(self._apply_to_one_rule, rule_moves)]
        weights = np.array([*list_moves.values(), *rule_moves.values()])
        self._move_probabilities = weights / weights.sum()

    def mutate_rules(self, rules: Rules) -> Rules:
        """Return `rules` after one or two moves. A move that does not apply is drawn again."""
        for _ in range(1 + (self._rng.random() < _SECOND_MOVE_PROBABILITY)):
            for _ in range(_MAX_ATTEMPT_COUNT):
                mutant = (
                    self._select_weighted(self._moves, self._move_probabilities)(rules)
                    if rules
                    else self._add_rule(rules)
                )
                if mutant != rules:
                    rules = mutant
                    break
        return rules

    def _select_weighted[Item](self, items: Sequence[Item], probabilities: Floats) -> Item:
        return items[min(int(probabilities.cumsum().searchsorted(self._rng.random())), len(items) - 1)]

    def _sample_index(self, count: int) -> int:
        return int(self._rng.random() * count)

    def _shift_index(self, index: int, count: int) -> int:
        """Return an index below `count` that is usually near `index`."""
        if self._rng.random() < _LONG_SHIFT_PROBABILITY:
            return self._sample_index(count)
        shift = int(self._rng.geometric(_SHIFT_SUCCESS_PROBABILITY)) * (2 * self._sample_index(2) - 1)
        return min(max(index + shift, 0), count - 1)

    def _insert_item[Item](self, items: tuple[Item, ...], item: Item) -> tuple[Item, ...]:
        index = self._sample_index(len(items) + 1)
        return (*items[:index], item, *items[index:])

    def _drop_item[Item](self, items: tuple[Item, ...]) -> tuple[Item, ...]:
        return _remove_item(items, self._sample_index(len(items)))

    def _move_item[Item](self, items: tuple[Item, ...]) -> tuple[Item, ...]:
        index = self._sample_index(len(items))
        return self._insert_item(_remove_item(items, index), items[index])

    def _add_rule(self, rules: Rules) -> Rules:
        action = self._select_weighted(self._vocabulary.actions, self._vocabulary.action_probabilities)
        rule = Rule(action, tuple(range(len(action.commands))), amount_index=max(len(action.amounts) - 1, 0))
        for _ in range(self._rng.choice(len(_CONDITION_COUNT_PROBABILITIES), p=_CONDITION_COUNT_PROBABILITIES)):
            rule = self._add_condition(rule)
        if action.amounts:
            level = self._sample_level(action) if self._rng.random() < _LEVEL_PROBABILITY else None
            rule = (
                rule._replace(level=level)
                if level
                else rule._replace(amount_index=self._sample_index(len(action.amounts)))
            )
        if self._rng.random() < _PRIORITY_PROBABILITY:
            rule = self._change_priority(rule)
        return self._insert_item(rules if len(rules) < self._max_rule_count else self._drop_item(rules), rule)

    def _split_rule(self, rules: Rules) -> Rules:
        """Add a copy of a rule that has another threshold and a further condition or other members."""
        if len(rules) == self._max_rule_count:
            return rules
        rule = self._shift_threshold(rules[self._sample_index(len(rules))])
        return self._insert_item(
            rules, self._add_condition(rule) if self._sample_index(2) else self._select_members(rule)
        )

    def _replace_rule(self, rules: Rules) -> Rules:
        return self._add_rule(self._drop_item(rules))

    def _drop_rule(self, rules: Rules) -> Rules:
        return self._drop_item(rules)

    def _move_rule(self, rules: Rules) -> Rules:
        return self._move_item(rules)

    def _apply_to_one_rule(self, move: Callable[[Rule], Rule]) -> Callable[[Rules], Rules]:
        def apply_move(rules: Rules) -> Rules:
            index = self._sample_index(len(rules))
            return _replace_item(rules, index, move(rules[index]))

        return apply_move

    def _sample_feature(self, action: ActionTemplate, is_suitable: Callable[[Feature], bool]) -> Feature | None:
        """Return a random suitable feature for `action`, or None if a few attempts find none."""
        features, probabilities = self._vocabulary.get_features(action)
        samples = (self._select_weighted(features, probabilities) for _ in range(_MAX_ATTEMPT_COUNT if features else 0))
        return next(filter(is_suitable, samples), None)

    def _sample_level(self, action: ActionTemplate) -> Condition | None:
        feature = self._sample_feature(action, lambda feature: feature.is_amount)
        is_above = self._rng.random() > _REFILL_PROBABILITY
        return Condition(feature, self._sample_index(len(feature.thresholds)), is_above) if feature else None

    def _shift_condition(self, condition: Condition) -> Condition:
        index = self._shift_index(condition.threshold_index, len(condition.feature.thresholds))
        return condition._replace(threshold_index=index)

    def _shift_threshold(self, rule: Rule) -> Rule:
        if not rule.conditions:
            return rule
        index = self._sample_index(len(rule.conditions))
        return rule._replace(
            conditions=_replace_item(rule.conditions, index, self._shift_condition(rule.conditions[index]))
        )

    def _add_condition(self, rule: Rule) -> Rule:
        is_above = bool(self._sample_index(2))
        used = [item.feature for item in rule.conditions if item.is_above == is_above or item.feature.negated_text]
        feature = self._sample_feature(rule.action, lambda feature: feature not in used)
        if feature is None or len(rule.conditions) == MAX_CONDITION_COUNT:
            return rule
        condition = Condition(feature, self._sample_index(len(feature.thresholds)), is_above)
        return rule._replace(conditions=(*rule.conditions, condition))

    def _drop_condition(self, rule: Rule) -> Rule:
        return rule._replace(conditions=self._drop_item(rule.conditions))

    def _replace_condition(self, rule: Rule) -> Rule:
        return self._add_condition(self._drop_condition(rule))

    def _change_amount(self, rule: Rule) -> Rule:
        """Shift the amount or the level of an integer action, or draw a new level."""
        if not rule.action.amounts:
            return rule
        shifted_amount = rule._replace(amount_index=self._shift_index(rule.amount_index, len(rule.action.amounts)))
        alternatives = [shifted_amount, rule._replace(level=self._sample_level(rule.action))]
        if rule.level:
            level = self._shift_condition(rule.level)
            alternatives += [rule._replace(level=level), shifted_amount._replace(level=level)]
        return alternatives[self._sample_index(len(alternatives))]

    def _change_priority(self, rule: Rule) -> Rule:
        if len(rule.members) == 1:
            return rule
        feature = self._sample_feature(rule.action, lambda feature: len(feature.quantities) > 1)
        return rule._replace(priority=Priority(feature, is_descending=bool(self._sample_index(2))) if feature else None)

    def _select_members(self, rule: Rule) -> Rule:
        """Keep a random range of the members, since neighbors in a set are often alike."""
        first, last = sorted((self._sample_index(len(rule.members)), self._sample_index(len(rule.members))))
        return rule._replace(members=rule.members[first : last + 1])

    def _change_members(self, rule: Rule) -> Rule:
        """Move, drop or add one member, or keep a range of them."""
        absent = sorted(set(range(len(rule.action.commands))).difference(rule.members))
        alternatives = [self._move_item(rule.members), self._move_item(rule.members)]
        if len(rule.members) > 1:
            alternatives += [self._drop_item(rule.members), self._select_members(rule).members]
        if absent:
            alternatives.append(self._insert_item(rule.members, absent[self._sample_index(len(absent))]))
        return rule._replace(members=alternatives[self._sample_index(len(alternatives))])


def iterate_simplifications(rules: Rules) -> Iterator[Rules]:
    """Yield the lists that lack one rule, or one part of a rule."""
    for index, rule in reversed(list(enumerate(rules))):
        yield _remove_item(rules, index)
        variants = [rule._replace(conditions=_remove_item(rule.conditions, key)) for key in range(len(rule.conditions))]
        variants += [
            rule._replace(priority=None),
            rule._replace(members=tuple(range(len(rule.action.commands)))),
            rule._replace(amount_index=max(len(rule.action.amounts) - 1, 0)),
        ]
        for variant in variants:
            if variant.complexity < rule.complexity:
                yield _replace_item(rules, index, variant)


def _remove_item[Item](items: tuple[Item, ...], index: int) -> tuple[Item, ...]:
    return items[:index] + items[index + 1 :]


def _replace_item[Item](items: tuple[Item, ...], index: int, item: Item) -> tuple[Item, ...]:
    return (*items[:index], item, *items[index + 1 :])
