"""The formatting of numbers, estimates, lists and state assignments."""

import pytest

from stratagem.formatting.values import format_assignment, format_count, format_estimate, format_list, format_number


@pytest.mark.parametrize(
    ("value", "expected"), [(0, "0.0000"), (0.88636, "0.8864"), (-12345.67, "-12,345.7"), (0.000123, "1.23e-04")]
)
def test_number_notation_depends_on_magnitude(value, expected):
    assert format_number(value) == expected


@pytest.mark.parametrize(
    ("mean", "stderr", "expected"),
    [
        (0.5, 0.0123, "0.5000 ± 0.01"),
        (0.5, 1e-5, "0.5000"),
        (0.5, None, "0.5000"),
        (2e-6, 1e-7, "2.00e-06 ± 1e-07"),
    ],
)
def test_estimate_shows_only_a_visible_error(mean, stderr, expected):
    assert format_estimate(mean, stderr) == expected


def test_count_of_one_is_singular():
    assert [format_count(count, "nodes") for count in (0, 1, 1200)] == ["0 nodes", "1 node", "1,200 nodes"]


def test_truncated_list_counts_omitted_items():
    assert format_list(["a", "b", "c", "d"], max_items=2) == "a, b, and 2 more"


def test_assignment_abbreviates_boolean_states():
    assert format_assignment({"speed": "fast", "rain": "false", "dig": "true"}) == "dig, no rain, speed=fast"
