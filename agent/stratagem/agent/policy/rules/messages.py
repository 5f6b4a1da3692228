"""A decision list as it is reported. Field names are also the names in JSON and in protobuf messages."""

from stratagem.agent.responses import ResponseModel

MAX_RULE_COUNT = 64


class DecisionRule(ResponseModel):
    """One rule of a decision list."""

    text: str
    """The whole rule, such as "if P(prev.damage is major or failed) > 0.35 then repair"."""
    members: list[str] = []
    """The texts that replace `<i>` in the other fields, in order; empty if the rule is for a single action."""
    priority: str = ""
    """What orders the members instead, such as "highest P(prev.worn_<i>) first"; empty if their order is fixed."""
    condition: str = ""
    """The part between "if" and "then"; empty if the rule always applies."""
    action: str
    """The part after "then"."""


class DecisionListValue(ResponseModel):
    """The expected value of the mission under a decision list."""

    mean: float
    """The mean over episodes that were not used to select the rules."""
    stderr: float
    """The standard error of `mean`."""


class DecisionList(ResponseModel):
    """A policy in the form of ordered rules over what is observed or believed."""

    rules: list[DecisionRule] = []
    """The rules, in order of priority."""
    otherwise: str
    """How the rules combine, and what happens to the actions that no rule starts."""
    value: DecisionListValue
    """The value of exactly these rules."""
    episodes: int
    """The number of episodes that `value` is based on."""
    steps: int | None = None
    """For an ongoing mission, the number of steps that `value` covers."""
