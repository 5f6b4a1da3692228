"""The interpretation of a column's text as dates or as categories."""

from datetime import date

import pytest

from stratagem.agent.formats.tables.column_values import canonicalize_label
from stratagem.agent.formats.tables.type_inference import ParsedColumn


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%Y-%m-%dT00:00Z"],
)
def test_date_format_is_inferred_from_the_column(date_format):
    dates = [date(2030, 2, 1), date(2030, 1, 31)]
    column = ParsedColumn([day.strftime(date_format) for day in dates])
    assert column.require_numbers(str).tolist() == [(day - date(1970, 1, 1)).days for day in dates]


@pytest.mark.parametrize("spellings", [("Zoë", " ZOE\u0308 ", "zoë."), ("1", "1.0", "Yes")])
def test_spellings_of_a_category_have_one_canonical_label(spellings):
    assert len({canonicalize_label(spelling) for spelling in spellings}) == 1
