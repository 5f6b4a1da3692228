"""Parsing of a column of dates as days since 1970-01-01 UTC.

The order of day and month in dates such as `02/03/2030` is inferred from the column as a unit.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from math import nan

from stratagem.agent.formats.tables.column_values import ColumnValues, normalize_text
from stratagem.agent.formats.tables.number_parsing import ParsedNumbers

_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_LAST_PATTERN = re.compile(
    r"(?P<first>\d{1,2})(?P<separator>[./-])(?P<second>\d{1,2})(?P=separator)(?:\d{4}|\d\d)\b"
)
_DATE_PREFIX_PATTERN = re.compile(
    r"\d{4}[./-]\d\d?[./-]\d"  # 2030-01-31
    rf"|{_YEAR_LAST_PATTERN.pattern}"  # 31/01/2030
    rf"|\d\d?[ -]{_MONTH_NAME}[ -]\d\d"  # 31 jan 2030
    rf"|{_MONTH_NAME} \d\d?,? \d{{4}}"  # january 31, 2030
)
_DETECTION_SAMPLE_SIZE = 100
_MONTHS_PER_YEAR = 12
_SECONDS_PER_DAY = 86_400


def contains_dates(column_values: ColumnValues) -> bool:
    """Return whether any of the column's first non-empty values starts like a date."""
    if not isinstance(column_values, list):
        return False
    sample = islice(filter(None, column_values), _DETECTION_SAMPLE_SIZE)
    return any(_DATE_PREFIX_PATTERN.match(normalize_text(text)) for text in sample)


def parse_dates(values: list[str]) -> ParsedNumbers:
    """Parse a column's distinct values, after `normalize_text`, as days since 1970. A time of day is a fraction."""
    year_last_dates = list(filter(None, map(_YEAR_LAST_PATTERN.match, values)))
    is_day_first = any(int(date["first"]) > _MONTHS_PER_YEAR or date["separator"] == "." for date in year_last_dates)
    is_month_first = any(int(date["second"]) > _MONTHS_PER_YEAR for date in year_last_dates)
    ambiguous_value = ""
    if is_day_first == is_month_first:  # There is no evidence, or it conflicts.
        ambiguous_dates = (date.string for date in year_last_dates if int(date["first"]) != int(date["second"]))
        ambiguous_value = next(ambiguous_dates, "")
    return ParsedNumbers([_parse_date(value, is_day_first) for value in values], ambiguous_value)


def _parse_date(value: str, is_day_first: bool) -> float:
    """Return the days since 1970, or NaN if `value` is not a date."""
    if not _DATE_PREFIX_PATTERN.match(value):
        return nan
    with suppress(ValueError, OverflowError):
        return _convert_to_days(datetime.fromisoformat(value.upper()))
    from dateutil import parser  # It is slow to import, and most tables do not need it.

    # `dayfirst` would also swap the month and the day of a date that starts with its year.
    is_year_last = bool(_YEAR_LAST_PATTERN.match(value))
    with suppress(ValueError, OverflowError):
        return _convert_to_days(parser.parse(value.upper(), dayfirst=is_day_first and is_year_last))
    return nan


def _convert_to_days(timestamp: datetime) -> float:
    """Return the days since 1970. A timestamp without a time zone is in UTC."""
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp() / _SECONDS_PER_DAY
