"""Feature encoding: converts the columns of choice sets to the design matrices that the models read.

There are three representations, each with one row for each candidate:

- `values` has one column for each feature: its number, or the code of its category level.
- `unit_matrix` has the *basic* columns: min-max scaled numbers, and one-hot levels.
- `design_matrix` has standardized numbers and one-hot levels, followed by missing-value indicators and by columns
  that compare a number with the others in its case. `DesignLayout` gives the order.

`training.feature_fitting` fits the encoding. The fields of `Feature` and `FeatureEncoding` are keys of the model file.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from stratagem.agent.advisor.choice_set_parsing import require_columns
from stratagem.agent.advisor.choice_sets import ChoiceSets
from stratagem.agent.errors import InvalidInput
from stratagem.agent.formats.tables.column_values import ColumnValues, canonicalize_label, convert_to_texts
from stratagem.agent.formats.tables.date_parsing import contains_dates
from stratagem.agent.formats.tables.type_inference import ParsedColumn
from stratagem.agent.responses import ResponseModel
from stratagem.agent.runtime.arrays import Bools, Floats, Ints, compute_offsets, concatenate_ranges, to_int_array

DesignMatrix = NDArray[np.float32]

_OUTLIER_Z_SCORE = 4  # The excess of a z-score over this magnitude is compressed logarithmically.
_WITHIN_CASE_BLOCK_COUNT = 4  # The differences from the case's mean, minimum and maximum, and the mean itself.


class Feature(ResponseModel):
    """The encoding of one column: categorical if it has `levels`, else numeric.

    Attributes:
        name: The name of the column.
        levels: The known category labels, the most frequent first.
        centre: The mean for standardization, which is also imputed for a missing value.
        scale: The standard deviation for standardization.
        low: The value that min-max scaling maps to 0.
        span: The range for min-max scaling.
        varies: Whether the value differs between the candidates of some case.
        has_gaps: Whether the training data has missing values, so that the feature gets an indicator column.
        is_date: Whether the values are dates, as days since 1970.
    """

    name: str
    levels: list[str] = []
    centre: float = 0
    scale: float = Field(1, gt=0)
    low: float = 0
    span: float = Field(1, gt=0)
    varies: bool = False
    has_gaps: bool = False
    is_date: bool = False


class FeatureEncoding(ResponseModel):
    """The features that a model reads, in column order."""

    features: list[Feature]

    @cached_property
    def names(self) -> list[str]:
        """[feature] The column names."""
        return [feature.name for feature in self.features]

    @cached_property
    def layout(self) -> DesignLayout:
        """The column layout of the design matrix."""
        return DesignLayout(self.features)

    def encode_choice_sets(self, choice_sets: ChoiceSets, is_lenient: bool = False) -> EncodedChoiceSets:
        """Encode the feature columns of `choice_sets`. An unknown category level is a missing value.

        Args:
            choice_sets: The cases. Their candidate names are available as the feature `candidate`.
            is_lenient: Whether a missing column and an unparsable number are missing values too, and not errors.

        Raises:
            InvalidInput: Unless `is_lenient`, if a column is missing, a number is unparsable, or dates and plain
                numbers are interchanged.
        """
        columns = {"candidate": choice_sets.candidates, **choice_sets.columns}
        if not is_lenient:
            require_columns(columns, self.names, ", and the model uses it")
        values = np.full((len(self.features), len(choice_sets.candidates)), np.nan)
        for index, feature in enumerate(self.features):
            column = columns.get(feature.name)
            if column is None:
                continue
            if feature.levels:
                values[index] = _encode_levels(column, self._level_codes[index])
            elif is_lenient and isinstance(column, list):
                values[index] = ParsedColumn(column).numbers
            else:
                values[index] = choice_sets.get_numeric_column(feature.name)
                if not is_lenient:
                    _validate_date_type(feature, column, values[index])
        return EncodedChoiceSets(self, values.T, choice_sets.offsets, choice_sets.chosen)

    @cached_property
    def _level_codes(self) -> list[dict[str, float]]:
        """For each feature, the code of each level."""
        return [{level: float(code) for code, level in enumerate(feature.levels)} for feature in self.features]


def _encode_levels(column: ColumnValues, code_by_level: dict[str, float]) -> list[float]:
    """Return the code of each value's level, or NaN if the level is unknown."""
    texts = convert_to_texts(column)
    code_by_text = {text: code_by_level.get(canonicalize_label(text), np.nan) for text in set(texts)}
    return list(map(code_by_text.__getitem__, texts))


def _validate_date_type(feature: Feature, column: ColumnValues, numbers: Floats) -> None:
    """Reject dates for a feature that was trained on plain numbers, and the reverse."""
    if feature.is_date != contains_dates(column) and not np.isnan(numbers).all():
        expected = "dates, like 2024-01-31" if feature.is_date else "plain numbers"
        raise InvalidInput(f"the model was trained with {feature.name!r} as {expected}; use the same format")


class DesignLayout:
    """The meaning of each column of a design matrix.

    The blocks of columns are, in order: the numeric features; one column for each level of each categorical feature;
    the missing-value indicators; and four within-case blocks over the numeric features that vary within a case.

    Attributes:
        numeric_features: [numeric column] The index of the feature.
        means: [numeric column] See `Feature.centre`.
        standard_deviations: [numeric column] See `Feature.scale`.
        minima: [numeric column] See `Feature.low`.
        ranges: [numeric column] See `Feature.span`.
        level_features: [level column] The index of the feature.
        level_codes: [level column] The code of the level.
        indicator_features: [indicator column] The index of the feature.
        varying_columns: The numeric columns that vary within a case.
        numeric_count: The number of numeric columns.
        basic_count: The number of basic columns, which are the numeric and the level columns.
        basic_labels: [basic column] `name`, or `name=level`.
        column_features: [column] The index of the feature from which the column derives.
        column_to_feature: [column, feature] The same as a one-hot matrix, which sums columns by feature.
        candidate_feature: The index of the feature `candidate`, or None if there is none.
    """

    def __init__(self, features: list[Feature]) -> None:
        """Compute the layout for `features`."""
        self.numeric_features = to_int_array(index for index, feature in enumerate(features) if not feature.levels)
        numeric = [features[index] for index in self.numeric_features]
        self.means = np.array([feature.centre for feature in numeric])
        self.standard_deviations = np.array([feature.scale for feature in numeric])
        self.minima = np.array([feature.low for feature in numeric])
        self.ranges = np.array([feature.span for feature in numeric])
        self.level_features = to_int_array(index for index, feature in enumerate(features) for _ in feature.levels)
        self.level_codes = to_int_array(code for feature in features for code in range(len(feature.levels)))
        self.indicator_features = to_int_array(index for index, feature in enumerate(features) if feature.has_gaps)
        self.varying_columns = to_int_array(column for column, feature in enumerate(numeric) if feature.varies)

        self.numeric_count = len(self.numeric_features)
        self.basic_count = self.numeric_count + len(self.level_features)
        self.basic_labels = [feature.name for feature in numeric]
        self.basic_labels += [f"{feature.name}={level}" for feature in features for level in feature.levels]
        within_case_features = np.tile(self.numeric_features[self.varying_columns], _WITHIN_CASE_BLOCK_COUNT)
        self.column_features = np.concatenate(
            (self.numeric_features, self.level_features, self.indicator_features, within_case_features)
        )
        self.column_to_feature = np.eye(len(features))[self.column_features]
        candidate_features = (index for index, feature in enumerate(features) if feature.name == "candidate")
        self.candidate_feature = next(candidate_features, None)


@dataclass
class EncodedChoiceSets:
    """Choice sets with encoded features. `len` gives the number of cases.

    Attributes:
        encoding: The encoding that produced `values`.
        values: [row, feature] A number or a level code. NaN is a missing value or an unknown level.
        offsets: [case + 1] The first row of each case, and then the row count.
        chosen: [row] 1 if the candidate was chosen, else 0.
        cached_design_matrix: The design matrix if it has been computed, else None.
    """

    encoding: FeatureEncoding
    values: Floats
    offsets: Ints
    chosen: Floats
    cached_design_matrix: DesignMatrix | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def row_count(self) -> int:
        """The number of candidates in all cases."""
        return len(self.chosen)

    @cached_property
    def sizes(self) -> Ints:
        """[case] The number of candidates."""
        return self.offsets[1:] - self.offsets[:-1]

    @cached_property
    def chosen_counts(self) -> Floats:
        """[case] The number of chosen candidates."""
        return np.add.reduceat(self.chosen, self.offsets[:-1])

    @property
    def design_matrix(self) -> DesignMatrix:
        """[row, column] All columns of the layout. It is computed on first use."""
        return self.cache_design_matrix()

    @cached_property
    def unit_matrix(self) -> Floats:
        """[row, basic column] The basic columns, scaled so that the training data lies in [0, 1]."""
        layout = self.encoding.layout
        scaled = (self._impute_numbers() - layout.minima) / layout.ranges
        return np.concatenate((scaled, self._encode_one_hot()), axis=1)

    def cache_design_matrix(self) -> DesignMatrix:
        """Compute the design matrix if necessary and return it. `select_cases` then copies it without recomputing."""
        if self.cached_design_matrix is None:
            self.cached_design_matrix = self._compute_design_matrix()
        return self.cached_design_matrix

    def list_rows(self, case_indices: Ints) -> Ints:
        """Return the row indices of the given cases, in order."""
        return concatenate_ranges(self.offsets[case_indices], self.sizes[case_indices])

    def select_cases(self, case_indices: Ints) -> Self:
        """Return a copy that has the given cases, in the given order."""
        rows = self.list_rows(case_indices)
        offsets = compute_offsets(self.sizes[case_indices])
        design_matrix = None if self.cached_design_matrix is None else self.cached_design_matrix[rows]
        return type(self)(self.encoding, self.values[rows], offsets, self.chosen[rows], design_matrix)

    def _compute_design_matrix(self) -> DesignMatrix:
        """Concatenate the blocks of columns in the order of the layout."""
        layout = self.encoding.layout
        z_scores = self._compute_z_scores()
        varying = z_scores[:, layout.varying_columns]
        case_starts = self.offsets[:-1]
        case_means = (np.add.reduceat(varying, case_starts) / self.sizes[:, None]).repeat(self.sizes, axis=0)
        case_minima = np.minimum.reduceat(varying, case_starts).repeat(self.sizes, axis=0)
        case_maxima = np.maximum.reduceat(varying, case_starts).repeat(self.sizes, axis=0)
        blocks = (
            z_scores,
            self._encode_one_hot(),
            np.isnan(self.values[:, layout.indicator_features]),
            varying - case_means,
            varying - case_minima,
            varying - case_maxima,
            case_means,
        )
        return np.concatenate(blocks, axis=1, dtype=np.float32)

    def _compute_z_scores(self) -> Floats:
        """Return the standardized numeric features with outliers compressed, [row, numeric column]."""
        layout = self.encoding.layout
        z_scores: Floats = (self._impute_numbers() - layout.means) / layout.standard_deviations
        excess = np.abs(z_scores) - _OUTLIER_Z_SCORE
        if excess.max(initial=0) > 0:
            compressed = np.sign(z_scores) * (_OUTLIER_Z_SCORE + np.log1p(np.maximum(excess, 0)))
            return np.where(excess > 0, compressed, z_scores)
        return z_scores

    def _impute_numbers(self) -> Floats:
        """Return the numeric features with the mean in place of a missing value, [row, numeric column]."""
        layout = self.encoding.layout
        numbers = self.values[:, layout.numeric_features]
        return np.where(np.isnan(numbers), layout.means, numbers)

    def _encode_one_hot(self) -> Bools:
        """Return whether each row has each level, [row, level column]."""
        layout = self.encoding.layout
        has_level: Bools = self.values[:, layout.level_features] == layout.level_codes
        return has_level
