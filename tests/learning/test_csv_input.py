"""`learn` gives the same network for every dialect of a CSV file."""

import pytest
from pytest import approx

from stratagem.agent.networks import learn
from tests.support.network_files import summarize_network


def test_spreadsheet_export_gives_the_same_network_as_a_clean_file(tmp_path):
    clean_lines = ["Is Wet,2020,kind"]
    exported_lines = ["\ufeffSurvey, May;;", "", "Is Wet;2020;kind", ";;"]
    for row in range(60):
        wet, amount, kind = ("Yes", 1.5 + row % 11, "a") if row % 3 else ("No", 0.25 * (row % 7), "")
        clean_lines.append(f"{wet},{amount},{kind}")
        exported_wet = wet.upper() if row % 9 == 0 else wet
        exported_lines.append(f"{exported_wet} ;{amount};{kind or 'NA'}".replace(".", ","))
    (tmp_path / "clean.csv").write_text("\n".join(clean_lines) + "\n")
    (tmp_path / "exported.csv").write_text("\r\n".join(exported_lines))
    expected = learn(tmp_path / "clean.csv").network
    assert expected.variables.keys() == {"Is Wet", "2020", "kind"}
    assert summarize_network(learn(tmp_path / "exported.csv").network) == summarize_network(expected)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("header", ['case, "a\nb", c', 'case,"a\nb",c', 'Title, "of\nsurvey"\n\ncase, "a,\n\nb", c'])
def test_multiline_header_adds_no_row(tmp_path, header, line_end):
    path = tmp_path / "data.csv"
    path.write_text(f"{header}\n1,2,3\n4,5,6\n", newline=line_end)
    network, notes = learn(path)
    assert notes.rows == 2
    assert network.variables["c"].states == ("3", "6")


@pytest.fixture
def decimal_comma_file(tmp_path):
    """A file in which only the column `weight` shows that the points in `income` separate thousands."""
    path = tmp_path / "data.csv"
    rows = "".join(f"{thousands}.250;{thousands},5\n" for thousands in range(1, 13))
    path.write_text(f"income;weight\n{rows}")
    return path


def test_decimal_mark_applies_to_all_columns(decimal_comma_file):
    assert learn(decimal_comma_file).notes.cuts["income"] == [5000, 9000]


def test_decimal_mark_applies_with_a_given_structure(decimal_comma_file):
    network = learn(decimal_comma_file).network
    refitted_network = learn(decimal_comma_file, network).network
    expected = network.variables["income"].initial_definition.values
    assert refitted_network.variables["income"].initial_definition.values == approx(expected)
