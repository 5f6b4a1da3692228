"""The schema of an advisor's rules file: hard constraints, soft constraints and training options.

Field names are the keys of the file. `conditions` evaluates the constraints.
"""

import re
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from stratagem.agent.errors import InvalidInput
from stratagem.agent.formats.input_files import read_file_bytes
from stratagem.agent.formats.tables.table import ColumnName
from stratagem.agent.formats.yaml_document import YamlDocument
from stratagem.agent.validation import Name, Names, ValidatedModel, wrap_in_list

COLUMN_REFERENCE_PATTERN = re.compile(r"(?P<side>person|job)\.(?P<column>.+)", re.IGNORECASE)

_RESERVED_COLUMNS = frozenset({"case", "person", "candidate", "chosen", "time", "detailer"})

# Kelemen and Liang name these four soft constraints and report their weights, but give no formulas.
_PAPER_SOFT_CONSTRAINTS = {
    "job_priority": {"job": "priority", "scale": [1, 5], "weight": 0.316},
    "location_preference": {"person": "wants", "prefers": "job.location", "weight": 0.064},
    "paygrade": {"person": "grade", "near": "job.grade", "within": 2, "weight": 0.358},
    "geographic_location": {"person": "region", "equals": "job.region", "weight": 0.262},
}

ModelKind = Literal["auto", "logistic", "mlp", "logit", "trees", "blend"]
SelectionCriterion = Literal["mse", "r", "j", "aic", "mdl"]

_Degree = Annotated[float, Field(ge=0, le=1)]
_HiddenSize = Annotated[int, Field(ge=1, le=100)]
_TrainingFraction = Annotated[float, Field(ge=0.1, le=0.9)]
_GRID_AXIS_LENGTH = Field(min_length=1, max_length=20)


class Operator(StrEnum):
    """An operator of a condition. The value is its key in a rules file."""

    EQUALS = "equals"
    DIFFERS = "differs"
    IN = "in"
    INCLUDES = "includes"
    AT_LEAST = "at_least"
    AT_MOST = "at_most"
    ABOVE = "above"
    BELOW = "below"
    PREFERS = "prefers"
    NEAR = "near"
    SCALE = "scale"
    TO = "to"

    @property
    def is_boolean(self) -> bool:
        """Whether the result is 0 or 1, as a hard constraint requires, and never a degree in between."""
        return self not in (Operator.PREFERS, Operator.NEAR, Operator.SCALE, Operator.TO)


class Condition(ValidatedModel):
    """A comparison of one column with operands, each of which is `job.COLUMN`, `person.COLUMN` or a constant.

    Its degree of satisfaction, from 0 to 1, is the product over the operators that are set.

    Attributes:
        person: The column of the person to compare.
        job: The column of the job to compare, if `person` is not set.
        equals: The value equals this operand.
        differs: The value differs from this operand.
        in_: The value is one of these. The key in a file is `in`.
        includes: The value is a list that contains all of these.
        at_least: The value is >= this operand.
        at_most: The value is <= this operand.
        above: The value is > this operand.
        below: The value is < this operand.
        prefers: The reciprocal rank of this operand in the value, which is a preference list.
        near: 1 where the value equals this operand, falling linearly to 0 at the distance `within`.
        within: The distance at which `near` reaches 0.
        scale: The two values that map linearly to 0 and to 1.
        to: The entry of `table` for the value and this operand.
        table: Degrees by the value and then by the operand. A missing entry is 0.
        order: Ordinal labels from the lowest to the highest, for the numeric operators.
        weight: The weight of a soft constraint before any training. The default is 1.
    """

    person: ColumnName | None = None
    job: ColumnName | None = None
    equals: Name | None = None
    differs: Name | None = None
    in_: Names = Field([], alias="in")
    includes: Names = []
    at_least: Name | None = None
    at_most: Name | None = None
    above: Name | None = None
    below: Name | None = None
    prefers: Name | None = None
    near: Name | None = None
    within: Annotated[float, Field(gt=0)] | None = None
    scale: Annotated[list[float], Field(max_length=2)] = []
    to: Name | None = None
    table: dict[Name, dict[Name, _Degree]] = {}
    order: Names = []
    weight: Annotated[float, Field(ge=0, le=1e15)] | None = None

    @property
    def operands(self) -> dict[Operator, str]:
        """The right operand of each operator that is set, as text. The items of a list are joined by `;`."""
        operands = {
            Operator.EQUALS: self.equals,
            Operator.DIFFERS: self.differs,
            Operator.IN: ";".join(self.in_),
            Operator.INCLUDES: ";".join(self.includes),
            Operator.AT_LEAST: self.at_least,
            Operator.AT_MOST: self.at_most,
            Operator.ABOVE: self.above,
            Operator.BELOW: self.below,
            Operator.PREFERS: self.prefers,
            Operator.NEAR: self.near,
            Operator.SCALE: "0" if self.scale else None,  # It is unary: the constant is a placeholder.
            Operator.TO: self.to,
        }
        return {operator: operand for operator, operand in operands.items() if operand}

    @model_validator(mode="after")
    def _validate_operators(self) -> Self:
        """Require one column, at least one operator, and the companion key of each operator."""
        if bool(self.person) == bool(self.job):
            raise ValueError("set exactly one of `person` and `job`; write the other side as `job.COLUMN`")
        if not self.operands:
            raise ValueError(f"the condition has no operator; add one of: {', '.join(Operator)}")
        if bool(self.near) != bool(self.within):
            raise ValueError("`near` and `within` require each other; set both")
        if bool(self.to) != bool(self.table):
            raise ValueError("`to` and `table` require each other; set both")
        if len(set(self.scale)) == 1:
            raise ValueError(f"`scale` needs the worst and the best value, such as [1, 5], got {self.scale}")
        return self


class Training(ValidatedModel):
    """The training options. All but the first two configure the grid search of `mlp`.

    Attributes:
        model: The kind of model. `auto` selects by cross-validated log loss among all kinds but `mlp`.
        seed: The seed of the cross-validation folds and of all other random choices.
        hidden: The sizes of the hidden layer to try.
        shares: The training fractions to try, as fractions of the people.
        restarts: The number of random restarts for each size and fraction.
        select_by: The selection criterion, a field of `NetworkTrial`.
        penalty: The complexity penalty λ in the criterion J.
    """

    model: ModelKind = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    hidden: Annotated[list[_HiddenSize], _GRID_AXIS_LENGTH, BeforeValidator(wrap_in_list)] = [2, 4, 8, 12, 20]
    shares: Annotated[list[_TrainingFraction], _GRID_AXIS_LENGTH, BeforeValidator(wrap_in_list)] = [0.5, 0.7, 0.9]
    restarts: Annotated[int, Field(ge=1, le=20)] = 2
    select_by: SelectionCriterion = "aic"
    penalty: Annotated[float, Field(ge=0, le=1e6)] = 0.1


class Rules(ValidatedModel):
    """The configuration of an advisor.

    Attributes:
        hard: Hard constraints. A person-job pair is eligible if it satisfies all of them.
        soft: Soft constraints by name. Each defines a feature from 0 to 1.
        features: Further features, such as `person.age` or `job.city`.
        exclude: Features that no model may use.
        training: The training options.
        retrain_after: The number of new decisions that starts a retraining, or 0 for never.
        include: `paper` adds the paper's four soft constraints to `soft` during validation.
    """

    hard: Annotated[list[Condition], Field(max_length=100)] = []
    soft: Annotated[dict[ColumnName, Condition], Field(max_length=100)] = {}
    features: Names = []
    exclude: Annotated[list[ColumnName], BeforeValidator(wrap_in_list)] = []
    training: Training = Field(default_factory=Training)
    retrain_after: Annotated[int, Field(ge=0, le=10**9)] = 50
    include: Literal["paper"] | None = Field(None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _expand_include(cls, data: Any) -> Any:
        """Merge the included soft constraints into `soft`, whose entries take precedence."""
        if not isinstance(data, Mapping) or str(data.get("include")).strip().lower() != "paper":
            return data
        soft = data.get("soft") or {}
        if isinstance(soft, Mapping):
            soft = {**_PAPER_SOFT_CONSTRAINTS, **soft}
        return {**data, "include": None, "soft": soft}

    @model_validator(mode="after")
    def _validate_constraints(self) -> Self:
        """Reject graded hard constraints, reserved names and unqualified features."""
        for index, condition in enumerate(self.hard):
            if condition.weight is not None or not all(operator.is_boolean for operator in condition.operands):
                raise ValueError(f"hard[{index}] has a weight or a non-Boolean operator; move it to `soft`")
        reserved_names = self.soft.keys() & _RESERVED_COLUMNS
        if reserved_names:
            raise ValueError(f"{min(reserved_names)!r} is a reserved column name; rename this soft constraint")
        for name in self.features:
            if not COLUMN_REFERENCE_PATTERN.fullmatch(name):
                raise ValueError(f"the feature {name!r} needs a prefix; write person.{name} or job.{name}")
        return self

    def has_same_features(self, other: Self) -> bool:
        """Return whether both rules define the same features, so that a model trained under one fits the other."""

        def describe_features(rules: Self) -> object:
            soft = {name: condition.model_dump(exclude={"weight"}) for name, condition in rules.soft.items()}
            return soft, set(rules.features), set(rules.exclude)

        return describe_features(self) == describe_features(other)

    @property
    def weights(self) -> dict[str, float]:
        """The weights of the soft constraints that are not excluded, sorted by name and normalized to sum to 1."""
        weights = {
            name: 1 if condition.weight is None else condition.weight
            for name, condition in sorted(self.soft.items())
            if name not in self.exclude
        }
        total = sum(weights.values()) or 1
        return {name: weight / total for name, weight in weights.items()}


def parse_rules(text: str | bytes, source: str = "rules") -> Rules:
    """Parse rules from YAML or JSON.

    Args:
        text: The content of a rules file.
        source: The name of the file in error messages.

    Raises:
        InvalidInput: If the rules are invalid. The message gives the line and the field path.
    """
    document = YamlDocument(text, source)
    try:
        return Rules.parse(document.value)
    except InvalidInput as error:
        raise document.locate_error(error) from None


def load_rules(path: str | Path) -> Rules:
    """Load rules from a YAML or JSON file.

    Raises:
        InvalidInput: If the file cannot be read or the rules are invalid.
    """
    return parse_rules(read_file_bytes(Path(path)), str(path))
