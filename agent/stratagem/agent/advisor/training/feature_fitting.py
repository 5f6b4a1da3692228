"""Infers a `FeatureEncoding` from training data: each column's type, its category levels or its scaling statistics."""

from collections.abc import Collection

import numpy as np

from stratagem.agent.advisor.choice_sets import ChoiceSets
from stratagem.agent.advisor.features import Feature, FeatureEncoding
from stratagem.agent.formats.tables.column_values import ColumnValues, canonicalize_label, factorize_texts
from stratagem.agent.formats.tables.date_parsing import contains_dates
from stratagem.agent.formats.tables.type_inference import ParsedColumn
from stratagem.agent.runtime.arrays import Floats

_MAX_LEVEL_COUNT = 64  # For one feature. Rarer levels are treated as unknown.
_MIN_CASES_PER_LEVEL = 3
_WINSORIZING_QUANTILES = (0.002, 0.998)  # Outliers are clipped to these before the mean and deviation are computed.


def fit_encoding(choice_sets: ChoiceSets, excluded_names: Collection[str]) -> FeatureEncoding:
    """Return the encoding of the columns that are not excluded and carry information, sorted by name."""
    columns = _select_feature_columns(choice_sets, excluded_names)
    features = (_fit_feature(choice_sets, name, values) for name, values in columns.items())
    return FeatureEncoding(features=[feature for feature in features if feature is not None])


def validate_feature_columns(choice_sets: ChoiceSets, excluded_names: Collection[str]) -> None:
    """Check that each feature column is either categorical or entirely numeric.

    Raises:
        InvalidInput: If a numeric column has an unparsable or ambiguous text.
    """
    for name, values in _select_feature_columns(choice_sets, {*excluded_names, "candidate"}).items():
        if isinstance(values, list) and not ParsedColumn(values).is_categorical:
            choice_sets.get_numeric_column(name)  # Raises for the first invalid text.


def _select_feature_columns(choice_sets: ChoiceSets, excluded_names: Collection[str]) -> dict[str, ColumnValues]:
    """Return the columns that may become features, sorted by name. The candidate's name is one of them."""
    unused_names = {*excluded_names, "detailer"}
    if choice_sets.has_timestamps():
        unused_names.add("time")
    columns: dict[str, ColumnValues] = {"candidate": choice_sets.candidates, **choice_sets.columns}
    return {name: columns[name] for name in sorted(columns.keys() - unused_names)}


def _fit_feature(choice_sets: ChoiceSets, name: str, values: ColumnValues) -> Feature | None:
    """Return the encoding of one column, or None if it carries no information."""
    if not isinstance(values, list):
        return _fit_numeric_feature(choice_sets, name, values, is_date=False)
    if name != "candidate":
        parsed_column = ParsedColumn(values)
        if not parsed_column.is_categorical:
            return _fit_numeric_feature(choice_sets, name, parsed_column.numbers, is_date=contains_dates(values))
    return _fit_categorical_feature(choice_sets, name, values)


def _fit_categorical_feature(choice_sets: ChoiceSets, name: str, texts: list[str]) -> Feature | None:
    """Select the levels that occur in the most cases, with ties in alphabetical order."""
    labels, label_indices = factorize_texts(texts, canonicalize_label)
    case_count = len(choice_sets)
    label_case_pairs = np.unique(label_indices * case_count + choice_sets.case_indices)
    case_count_by_label = dict(zip(labels, np.bincount(label_case_pairs // case_count).tolist(), strict=True))
    levels = [label for label, count in case_count_by_label.items() if label and count >= _MIN_CASES_PER_LEVEL]
    if not levels or len(labels) == 1:
        return None
    levels.sort(key=lambda label: (-case_count_by_label[label], label))
    return Feature(name=name, levels=levels[:_MAX_LEVEL_COUNT])


def _fit_numeric_feature(choice_sets: ChoiceSets, name: str, values: Floats, is_date: bool) -> Feature | None:
    """Compute the statistics for standardization and for min-max scaling."""
    present_values = values[~np.isnan(values)]
    if len(present_values) == 0:
        return None
    minimum = float(present_values.min())
    maximum = float(present_values.max())
    has_missing_values = len(present_values) < len(values)
    if minimum == maximum and not has_missing_values:
        return None

    winsorized = present_values.clip(*np.quantile(present_values, _WINSORIZING_QUANTILES, method="nearest"))
    if np.ptp(winsorized) > 0:
        standard_deviation = winsorized.std()
    elif maximum > minimum:  # Only the outliers vary.
        standard_deviation = present_values.std()
    else:
        standard_deviation = 1
    if minimum >= 0 and maximum <= 1:
        # A degree of satisfaction keeps its scale, so that its weight is comparable with the declared one.
        minimum = 0
        maximum = 1
    return Feature(
        name=name,
        centre=winsorized.mean(),
        scale=standard_deviation or 1,
        low=minimum,
        span=(maximum - minimum) or 1,
        varies=choice_sets.varies_within_cases(values),
        has_gaps=has_missing_values,
        is_date=is_date,
    )
