"""The text of a rule. Names, `prev.` and `sum` are as in a mission's expressions."""

from stratagem.agent.policy.rules.language import MEMBER_PLACEHOLDER, Condition, Rule
from stratagem.agent.policy.rules.messages import DecisionRule

_MIN_RANGE_LENGTH = 3  # Fewer consecutive numbers are listed.


def describe_rule(rule: Rule) -> DecisionRule:
    """Return the response form of `rule`."""
    members = [rule.action.members[member] for member in rule.members] if rule.action.members else []
    condition = " and ".join(map(_format_condition, rule.conditions))
    action = _format_action(rule)
    priority = ""
    if len(members) == 1:
        condition = condition.replace(MEMBER_PLACEHOLDER, members[0])
        action = action.replace(MEMBER_PLACEHOLDER, members.pop())
    elif rule.priority:
        priority = f"{'highest' if rule.priority.is_descending else 'lowest'} {rule.priority.feature.text} first"
    text = f"if {condition} then {action}" if condition else action
    if members:
        order = f", {priority}" if priority else ""
        text = f"for each {MEMBER_PLACEHOLDER} in {_format_members(members)}{order}: {text}"
    elif not condition:
        text = f"always {action}"
    return DecisionRule(text=text, members=members, priority=priority, condition=condition, action=action)


def _format_condition(condition: Condition) -> str:
    feature = condition.feature
    if feature.negated_text:
        return feature.text if condition.is_above else feature.negated_text
    return f"{feature.text} {'>' if condition.is_above else '<='} {condition.threshold:.10g}"


def _format_action(rule: Rule) -> str:
    action = rule.action
    if not action.amounts:
        return action.text
    amount = action.amounts[rule.amount_index]
    if rule.level is None:
        return f"{action.text} = {amount}"
    feature = rule.level.feature
    operand = f"({feature.text})" if len(feature.quantities[0]) > 1 else feature.text
    level = f"{rule.level.threshold:.10g}"
    distance = f"{operand} - {level}" if rule.level.is_above else f"{level} - {operand}"
    return f"{action.text} = min({distance}, {amount})"


def _format_members(members: list[str]) -> str:
    """Return a range such as `1..20` if the members are consecutive numbers, and otherwise a list."""
    if len(members) >= _MIN_RANGE_LENGTH and members[0].isdecimal():
        first = int(members[0])
        if members == [str(number) for number in range(first, first + len(members))]:
            return f"{first}..{members[-1]}"
    separator = "; " if any("," in member for member in members) else ", "
    return f"[{separator.join(members)}]"
