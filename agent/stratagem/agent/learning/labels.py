"""Cleaning of a categorical column: which spellings are one category, and which mark a missing value.

`Yes` and `yes` are one category and `NA` is missing, but `AA` and `Aa` are two genotypes and `NA` beside `EU` is a
region. Pattern rules decide most cases, and a chi-squared test against the other columns decides the rest. Every
decision is recorded, so that it can be reported.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple
from unicodedata import normalize

import numpy as np

from stratagem.agent.formats.tables.column_values import canonicalize_label, factorize_texts, normalize_text
from stratagem.agent.formats.tables.type_inference import NONE_LABEL, ParsedColumn
from stratagem.agent.runtime.arrays import Ints

# "auto" decides from the data. "exact" keeps every spelling. "normalize" ignores case, and every marker is missing.
type LabelMode = Literal["auto", "exact", "normalize"]

_MISSING_MARKERS = frozenset({"na", "n/a", "#n/a", "nan", "null", "?", "*", "<na>"})
_MAX_CODE_LETTERS = 2
_SHORT_WORDS = frozenset({"no", "ok", "on", "up", "hi", "lo", "y", "n"})  # As short as codes, but case-insensitive.
_GENOTYPE_PATTERN = re.compile(r"(?:([a-z])/?\1)+")  # Case-folded allele pairs, such as "aabb".
_PREFIXED_UNIT_PATTERN = re.compile(r"[a-z][A-Z]")  # Such as "mW".
_MIN_CATEGORY_ROWS = 5  # For the chi-squared approximation.
_SIGNIFICANCE_LEVEL = 1e-3  # For all of a column's independence tests together.
# A marker is a category if the column's other labels, one on each line, match the pattern of its family of codes.
_CODE_FAMILY_PATTERN_BY_MARKER = {
    # Sales regions, or two-letter country codes.
    "NA": re.compile(r"(?ms).*^(?:EU|EUR|EMEA|APAC|APJ|LATAM|ANZ|MEA)$.*|(?:([A-Z])(?!\1)[A-Z]\n){2,}"),
    "Na": re.compile(r"(?:[A-Z][a-z]?\n){2,}"),  # Chemical elements.
    "*": re.compile(r"(?ms).*^\*{2,}$.*"),  # Star ratings.
}


class LabelNotes(NamedTuple):
    """The decisions about one column.

    Attributes:
        merged: For each spelling that was replaced, the label that replaced it.
        missing: For each marker that was read as a missing value, its row count.
        kept: Labels that stay categories, although they resemble a marker or differ from another only by case.
    """

    merged: dict[str, str]
    missing: dict[str, int]
    kept: list[str]


def is_missing_marker(text: str, mode: LabelMode) -> bool:
    """Return whether `text` may denote a missing value. `none` does so only in the mode "normalize"."""
    if mode == "normalize" and normalize_text(text) == NONE_LABEL:
        return True
    return mode != "exact" and normalize_text(text) in _MISSING_MARKERS


def compute_category_key(text: str) -> str:
    """Return the key under which `Yes` equals `yes` and `1.0` equals `1`, but `yes` does not equal `1`."""
    normalized = normalize_text(text)
    return normalized if normalized.isalpha() else canonicalize_label(normalized)


def resolve_labels(
    texts: list[str], mode: LabelMode, other_columns: Iterable[list[str]]
) -> tuple[list[str], LabelNotes]:
    """Give each category of a column one spelling, which is its most frequent one.

    Args:
        texts: [row] the column.
        mode: How spellings are compared.
        other_columns: The rest of the table. It is read only if short codes differ by case.

    Returns:
        [row] the labels, with "" for a missing value; and the decisions that were made.
    """
    spellings, spelling_indices = factorize_texts(texts, _trim_spelling)
    if mode == "exact":
        return [spellings[index] for index in spelling_indices.tolist()], LabelNotes({}, {}, [])
    row_counts = Counter(dict(zip(spellings, np.bincount(spelling_indices).tolist(), strict=True)))
    del row_counts[""]
    markers = [spelling for spelling in row_counts if is_missing_marker(spelling, mode)]
    kept = _find_markers_among_codes(markers, row_counts) if mode == "auto" else []
    missing = {marker: row_counts.pop(marker) for marker in markers if marker not in kept}
    # A dash is a missing value among numbers, but a category beside "+".
    has_several_other_spellings = len(row_counts.keys() - {"-"}) > 1
    if "-" in row_counts and has_several_other_spellings and not ParsedColumn(list(row_counts)).is_categorical:
        missing["-"] = row_counts.pop("-")

    spellings_by_key: dict[str, list[str]] = {}  # The most frequent spelling is first.
    for spelling, _ in row_counts.most_common():
        spellings_by_key.setdefault(compute_category_key(spelling), []).append(spelling)
    code_groups = [group for group in spellings_by_key.values() if _are_case_variants_of_code(group)]
    if (
        mode == "auto"
        and code_groups
        and _is_case_significant(code_groups, list(spellings_by_key), texts, other_columns)
    ):
        kept += [spelling for group in code_groups for spelling in group]
    merged = {
        variant: most_frequent
        for most_frequent, *variants in spellings_by_key.values()
        for variant in variants
        if variant not in kept
    }

    replacements = merged | dict.fromkeys(missing, "")
    labels = [replacements.get(spelling, spelling) for spelling in spellings]
    return [labels[index] for index in spelling_indices.tolist()], LabelNotes(merged, missing, sorted(set(kept)))


def _trim_spelling(text: str) -> str:
    return normalize("NFC", text.strip())


def _find_markers_among_codes(markers: list[str], spellings: Iterable[str]) -> list[str]:
    """Return the markers that are members of the same family of codes as the column's other spellings."""
    other_labels = "".join(f"{spelling}\n" for spelling in spellings if spelling not in markers)
    patterns = _CODE_FAMILY_PATTERN_BY_MARKER
    return [marker for marker in markers if marker in patterns and patterns[marker].fullmatch(other_labels)]


def _are_case_variants_of_code(spellings: list[str]) -> bool:
    """Return whether the spellings are of a code such as `Co` or `mW`. The case of an ordinary word means nothing."""
    folded = normalize_text(spellings[0])
    if len(spellings) < 2 or folded in _SHORT_WORDS or any(spelling.casefold() != folded for spelling in spellings):
        return False
    is_short = sum(map(str.isalpha, folded)) <= _MAX_CODE_LETTERS
    return is_short or bool(_GENOTYPE_PATTERN.fullmatch(folded)) or any(map(_PREFIXED_UNIT_PATTERN.match, spellings))


def _is_case_significant(
    code_groups: list[list[str]], category_keys: list[str], texts: list[str], other_columns: Iterable[list[str]]
) -> bool:
    """Return whether case distinguishes categories: it is the only difference, or it predicts another column."""
    if len(category_keys) == 1 or all(map(_GENOTYPE_PATTERN.fullmatch, category_keys)):
        return True
    spellings, spelling_indices = factorize_texts(texts, _trim_spelling)
    rows_by_group = [
        np.flatnonzero(np.isin(spelling_indices, [spellings.index(spelling) for spelling in group]))
        for group in code_groups
    ]
    p_values = []
    for column in other_columns:
        _, categories = factorize_texts(column, compute_category_key)
        p_values += [_test_independence(spelling_indices[rows], categories[rows]) for rows in rows_by_group]
    return any(p_value * len(p_values) < _SIGNIFICANCE_LEVEL for p_value in p_values)  # Bonferroni correction.


def _test_independence(spelling_indices: Ints, categories: Ints) -> float:
    """Return the p-value of Pearson's chi-squared test. Rare categories are pooled, and rare spellings are dropped."""
    from scipy.stats import chi2_contingency, contingency  # SciPy is slow to import.

    pooled_categories = np.where(np.bincount(categories)[categories] < _MIN_CATEGORY_ROWS, -1, categories)
    is_frequent = np.bincount(spelling_indices)[spelling_indices] >= _MIN_CATEGORY_ROWS
    if not is_frequent.any():
        return 1.0
    counts = contingency.crosstab(spelling_indices[is_frequent], pooled_categories[is_frequent]).count
    return float(chi2_contingency(counts).pvalue)
