"""The CSV form of an advisor's rankings and assignments."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain

from stratagem.agent.advisor import Assignment, Ranking
from stratagem.cli.output import format_csv, write_csv


def print_rankings(rankings: Iterable[Ranking], as_json: bool, explains_scores: bool, includes_ids: bool) -> None:
    """Stream `rankings` to standard output as CSV, or print them as one JSON object.

    Args:
        rankings: At least one ranking.
        as_json: Whether to print JSON, which has all fields.
        explains_scores: Whether to add the score and contribution columns, and a row for each excluded candidate.
        includes_ids: Whether to add the column `ranking_id`.
    """
    if as_json:
        print('{"rankings":[' + ",".join(ranking.model_dump_json() for ranking in rankings) + "]}")
        return
    # Read ahead to the first ranking with a candidate. It gives the feature names for the header, and scoring it
    # raises any input error before there is output.
    remaining_rankings = iter(rankings)
    buffered_rankings = []
    for ranking in remaining_rankings:
        buffered_rankings.append(ranking)
        if ranking.candidates:
            break
    features = sorted(buffered_rankings[-1].contributions)

    header = ["case", "candidate", "probability", "rank"]
    if includes_ids:
        header.append("ranking_id")
    if explains_scores:
        header += ["pick", "none", "excluded", "score", *(f"from_{feature}" for feature in features)]
    write_csv(sys.stdout, [header])
    rows_by_ranking = (
        _iterate_ranking_rows(ranking, features, explains_scores, includes_ids)
        for ranking in chain(buffered_rankings, remaining_rankings)
    )
    write_csv(sys.stdout, chain.from_iterable(rows_by_ranking))


def format_placements(assignment: Assignment) -> str:
    """Return one CSV row for each case, with the unassigned cases last, and no final line feed."""
    rows: list[list[object]] = [["case", "candidate", "probability", "score"]]
    for placement in assignment.placements:
        rows.append([placement.case, placement.candidate, placement.probability, placement.score])
    rows += [[case_id, "", "", ""] for case_id in assignment.unassigned]
    return format_csv(rows).removesuffix("\n")


def _iterate_ranking_rows(
    ranking: Ranking, features: list[str], explains_scores: bool, includes_ids: bool
) -> Iterator[list[object]]:
    """Yield the rows of one ranking, with the columns of the header in `print_rankings`."""
    id_column = [ranking.id] if includes_ids else []
    for index, (candidate, probability) in enumerate(zip(ranking.candidates, ranking.probabilities, strict=True)):
        row: list[object] = [ranking.case, candidate, probability, index + 1, *id_column]
        if explains_scores:
            row += [int(candidate == ranking.pick), ranking.none, "", ranking.scores[index]]
            row += [ranking.contributions[feature][index] for feature in features]
        yield row
    if explains_scores:
        empty_score_columns = [""] * (1 + len(features))
        for candidate, reason in sorted(ranking.excluded.items()):
            yield [ranking.case, candidate, 0, "", *id_column, 0, ranking.none, reason, *empty_score_columns]
