"""Print the calibration table and the failing seeds: `python -m tests.calibration [FAMILY ...]`."""

import argparse
import json
import statistics
import sys
import time
import warnings
from collections import defaultdict
from pathlib import Path

from stratagem.agent import LocalAgent
from tests.calibration.criteria import compute_coverage, list_failures
from tests.calibration.families.constrained_runs import ConstrainedRunCase
from tests.calibration.runner import FAMILIES, generate_case, run_case

NAME_WIDTH = 16
HIGH_CONFIDENCE = 0.99


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.calibration", description=__doc__)
    parser.add_argument("families", nargs="*", choices=list(FAMILIES), metavar="FAMILY", help=", ".join(FAMILIES))
    seeds = parser.add_mutually_exclusive_group()
    seeds.add_argument("--count", type=int, help="run this many seeds; by default those of the default tests")
    seeds.add_argument("--full", action="store_true", help="run the seeds of the slow tests")
    seeds.add_argument("--seed", type=int, nargs="+", help="run these seeds, and print every finding")
    parser.add_argument("--start", type=int, default=0, help="the first seed, without --seed")
    parser.add_argument("--seconds", type=float, help="limit each plan or decision by time instead of evaluations")
    parser.add_argument("--verbose", action="store_true", help="print every finding")
    parser.add_argument("--dump", type=Path, metavar="DIRECTORY", help="write the inputs to DIRECTORY/FAMILY-SEED/")
    return parser.parse_args()


def generate_cases(arguments, family):
    """Return `{seed: case}` for the seeds and the time limit that `arguments` select."""
    counts = FAMILIES[family]
    count = arguments.count or (counts.full if arguments.full else counts.sample)
    seeds = arguments.seed or range(arguments.start, arguments.start + count)
    cases = {seed: generate_case(family, seed) for seed in seeds}
    if arguments.seconds:
        for case in cases.values():
            del case.settings["evaluations"]
            case.settings["seconds"] = arguments.seconds
    return cases


def dump_case(agent, case, output_directory):
    inputs = case.get_inputs()
    if isinstance(case, ConstrainedRunCase):
        for index, history in enumerate(case.histories):
            inputs[f"reports-{index}.jsonl"] = case.follow_advice(agent, history)[1]
    output_directory.mkdir(parents=True, exist_ok=True)
    for file_name, content in inputs.items():
        if file_name.endswith(".jsonl"):
            content = "\n".join(map(json.dumps, content))
        elif file_name.endswith(".json"):
            content = json.dumps(content, indent=1)
        (output_directory / file_name).write_text(content + "\n")


def format_statistic(compute_statistic, values, number_format):
    return format(compute_statistic(values), number_format) if values else "-"


def summarize_results(results, cpu_seconds):
    """Return one table row, as `{heading: value}`. `stderr` is the median of the relative stated errors above 0."""
    estimates = [estimate for result in results for estimate in result.estimates]
    exact_estimates = [estimate for estimate in estimates if estimate.is_exact]
    relative_stderrs = [
        estimate.stderr / abs(estimate.expected) for estimate in estimates if estimate.stderr and estimate.expected
    ]
    optimal_flags = [flag for result in results for flag in result.optimal_flags]
    confident_flags = [
        confidence >= HIGH_CONFIDENCE for result in results for confidence, _ in result.constraint_outcomes
    ]
    risk_ratios = [ratio for result in results for ratio in result.risk_ratios]
    return {
        "cases": len(results),
        "failed": sum(bool(result.failures) for result in results),
        "exact": len(exact_estimates),
        "wrong": sum(estimate.error_ratio > 1 for estimate in exact_estimates),
        "approximate": len(estimates) - len(exact_estimates),
        "coverage": f"{compute_coverage(results):.1%}",
        "with stderr": len(relative_stderrs),
        "stderr": format_statistic(statistics.median, relative_stderrs, ".1e"),
        "optimal": format_statistic(statistics.mean, optimal_flags, ".0%"),
        f"confidence>={HIGH_CONFIDENCE}": format_statistic(statistics.mean, confident_flags, ".0%"),
        "median risk/bound": format_statistic(statistics.median, risk_ratios, ".2f"),
        "CPU seconds": f"{cpu_seconds:.1f}",
    }


def print_findings(family, results, is_verbose):
    findings_by_kind = defaultdict(list)
    for result in results:
        for failure in result.failures:
            findings_by_kind[f"FAIL {failure.kind}"].append(failure)
        for note in result.notes:
            findings_by_kind[f"note {note.kind}"].append(note)
    for kind, findings in sorted(findings_by_kind.items()):
        print(f"{family}: {kind}: seeds", *sorted({finding.seed for finding in findings}))
        for finding in findings if is_verbose else findings[:1]:
            print(f"    seed {finding.seed}: {finding.message}", flush=True)


def print_table(rows):
    headings = list(rows["all"])
    print("family".ljust(NAME_WIDTH), *headings, sep="  ")
    for name, row in rows.items():
        print(name.ljust(NAME_WIDTH), *(str(row[heading]).rjust(len(heading)) for heading in headings), sep="  ")


def main():
    arguments = parse_arguments()
    warnings.simplefilter("error", RuntimeWarning)  # As in the tests.
    agent = LocalAgent()
    rows = {}
    all_results = []
    total_seconds = 0.0
    failed_families = []
    for family in arguments.families or FAMILIES:
        cases = generate_cases(arguments, family)
        start_seconds = time.process_time()
        results = [run_case(agent, case, seed) for seed, case in cases.items()]
        cpu_seconds = time.process_time() - start_seconds
        print_findings(family, results, arguments.verbose or bool(arguments.seed))
        rows[family] = summarize_results(results, cpu_seconds)
        all_results += results
        total_seconds += cpu_seconds
        if list_failures(results):
            failed_families.append(family)
        if arguments.dump:
            for seed, case in cases.items():
                dump_case(agent, case, arguments.dump / f"{family}-{seed}")
    print_table(rows | {"all": summarize_results(all_results, total_seconds)})
    print("failed families:", ", ".join(failed_families) or "none")
    return 1 if failed_families else 0


if __name__ == "__main__":
    sys.exit(main())
