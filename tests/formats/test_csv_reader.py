"""The CSV reader gives the same table for every dialect of a file, or an error with its line."""

import numpy as np
import pytest

from stratagem.agent import InvalidInput
from stratagem.agent.advisor import load_table

CLEAN_CSV = "case,candidate,day rate,fit\n1,Zoë,1250.5,0.25\n1,007,3000,\n"
EXPECTED = {"case": ["1", "1"], "candidate": ["Zoë", "007"], "day_rate": [1250.5, 3000], "fit": [0.25, np.nan]}


def load_columns(directory, content):
    """Write `content` to `t.csv`, and return its columns by name."""
    path = directory / "t.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_table(path).to_dict()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", ", "),
        CLEAN_CSV.replace("\n", ",\n"),
        CLEAN_CSV.replace("\n1,007", "\n\n  \n,,,\n1,007") + "\n,,,\n",
        "Picks, for the yard, by case\n\nexported;today\n" + CLEAN_CSV,
        "sep=;\n" + CLEAN_CSV.replace(",", ";"),
        CLEAN_CSV.replace("case,candidate,day rate", "CASE ,Candidate,Day-Rate"),
        ",case,candidate,day_rate,fit\n0,1,Zoë,1250.5,0.25\n1,1,007,3000,\n",
        "case;candidate;day_rate;fit\n1;Zoë;1.250,5;0,25\n1;007;3.000;\n",
        "case;candidate;day_rate;fit\n1;Zoë;1\u00a0250,5;25 %\n1;007;3\u00a0000;#N/A\n",
        'case,candidate,day_rate,fit\n1,Zoë,"$1,250.50",2.5e-1\n1,007,"$3,000",n/a\n',
        "case,candidate,day_rate,fit\n1,Zoë,1250.5 EUR,０.２５\n1,007,3000 EUR,NaN\n",  # noqa: RUF001
    ],
)
def test_every_dialect_gives_the_same_table(tmp_path, text):
    np.testing.assert_equal(load_columns(tmp_path, text), EXPECTED)


def test_decimal_commas_make_points_group_separators(tmp_path):
    columns = load_columns(tmp_path, "case;pay;fit\n1;1.200;0,5\n2;3.400;0,25\n")
    assert columns["pay"].tolist() == [1200, 3400]


def test_codes_stay_text(tmp_path):
    columns = load_columns(tmp_path, "case,children,grade\n1,1,E5\n2,2,E6\n3,3,E7\n4,4+,E8\n")
    assert columns["children"] == ["1", "2", "3", "4+"]
    assert columns["grade"] == ["E5", "E6", "E7", "E8"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("case,fit\n", "no rows below its header"),
        ("case,fit,Fit\n1,2,3\n", "two columns are named 'fit'"),
        ("case,fit\n1,2\n1,2,5\n", "t.csv:3: column 3 has a value and no name"),
        ("case,fit\n1,2\n1,2,5,6\n", "line 3 has more cells"),
        ("case,fit\n1,2,5,6\n", "line 2 has more cells"),
        ('case,fit\n1,"2\n', "check its quotes"),
        ("title\ncase,fit\n1,0.5\n\n2,0.7\n3,0.1\n4,about 2\n", "t.csv:7: fit: 'about 2' is not a number"),
        ("case,fit\n1,0.5\n2,0.7\n3,inf\n", "t.csv:4: fit: 'inf' is not a number"),
        ("case;pay\n1;1,200\n", "'1,200' is ambiguous"),
        ("case,day\n1,01/02/2030\n", "is ambiguous; write dates like"),
        ("job,vacancies\nwelder,2\ncook,3\nTotal,5\n", "t.csv:4: the last row is a total"),
        (CLEAN_CSV.encode("cp1252"), "save it as `CSV UTF-8`"),
        (CLEAN_CSV.encode("utf-16"), "save it as `CSV UTF-8`"),
    ],
)
def test_malformed_or_ambiguous_file_is_rejected(tmp_path, content, message):
    with pytest.raises(InvalidInput, match=message):
        load_columns(tmp_path, content)
