"""The text form of a solution."""

from stratagem.agent import Solution
from stratagem.cli.output import escape_control_characters
from stratagem.cli.rendering.tables import format_table
from stratagem.formatting.policies import build_rule_rows, build_solution_rows, format_rule_semantics, format_rule_value


def format_solution(solution: Solution) -> str:
    """Return the policy's value and method, followed by any decision list."""
    text = format_table(build_solution_rows(solution))
    rules = solution.rules
    if rules is None:
        return text
    rule_lines = [format_table(build_rule_rows(rules))] if rules.rules else []
    semantics = escape_control_characters(format_rule_semantics(rules))
    return "\n".join([text, "", "Rules", *rule_lines, semantics, format_rule_value(rules)])
