"""Accuracy and speed of the advisor, on public choice data beside baselines and on a simulated detailer.

uv run --group peers python simulations/benchmarks/advisor.py [--choices DIRECTORY] [SECTION…]
"""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any
from zlib import crc32

import grpc
import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from harness import (
    CLI_COMMAND,
    ECHO_METHOD,
    Rows,
    format_milliseconds,
    measure_process,
    measure_seconds,
    run_sections,
    start_echo_server,
    start_service,
)
from stratagem.agent.advisor import Feedback, LocalAdvisors, Offers, Rules, Scorer, Table, Training, rank, train
from stratagem.agent.advisor.choice_set_parsing import parse_choice_sets
from stratagem.agent.advisor.eligibility import build_choice_sets
from stratagem.agent.advisor.scorer import build_declared_scorer
from stratagem.services import Client
from stratagem.services.proto_conversion import encode_message
from stratagem.simulations.synthetic_advisor_data import NAVY_RULES, SimulatedDetailer, generate_navy_offers
from stratagem.v1 import advisor_pb2, advisor_pb2_grpc

FOLD_COUNT = 5
SEED_COUNT = 5
TEST_SEED = 100
CHANGED_WEIGHTS = {"job_priority": 0.1, "location_preference": 0.6, "paygrade": 0.1, "geographic_location": 0.2}
BASELINE_LABEL = "bare grpc.aio call"


def assign_folds(frame: Any, salt: str) -> Any:
    """Return each row's fold, by a hash of its person."""
    return frame["person"].map(lambda person: crc32(f"{person}{salt}".encode()) // 7 % FOLD_COUNT).to_numpy()


def compute_baseline_losses(frame: Any, test_fold: int) -> list[float]:
    """Return each baseline's log loss on one fold, after training on the others."""
    from baseline_choice_models import BASELINES, compute_tuned_log_loss, encode_frame  # Only this needs LightGBM.

    data = encode_frame(frame)
    is_test = assign_folds(frame, "split") == test_fold
    tuning_folds = assign_folds(frame, "tuning")[~is_test]
    return [
        compute_tuned_log_loss(baseline, data.select_rows(~is_test), tuning_folds, data.select_rows(is_test))
        for baseline in BASELINES.values()
    ]


def compare_on_public_data(options: Namespace) -> Rows:
    """Give the log loss on held-out people, as the mean of five folds, and the time of `advisor train` on all."""
    yield ["set", "logit", "lightgbm_binary", "lightgbm_rank", "mlp", "ours", "against the best", "time", "selected"]
    for path in sorted(options.choices.glob("*.csv")):
        frame = pd.read_csv(path)
        jobs = (delayed(compute_baseline_losses)(frame, fold) for fold in range(FOLD_COUNT))
        baseline_losses = np.mean(Parallel(n_jobs=-1)(jobs), axis=0)
        losses = []
        selected_models = set()
        for fold in range(FOLD_COUNT):
            is_test = assign_folds(frame, "split") == fold
            scorer = train(Table.parse(frame[~is_test]))
            test_sets = parse_choice_sets(Table.parse(frame[is_test]), has_choices=True)
            losses.append(scorer.compute_metrics(test_sets).log_loss)
            selected_models.add(scorer.summary.model)
        with TemporaryDirectory() as directory:
            usage = measure_process([*CLI_COMMAND, "advisor", "train", str(path), "--out", f"{directory}/model.json"])
        yield [
            path.stem,
            *(f"{loss:.4f}" for loss in (*baseline_losses, fmean(losses))),
            f"{fmean(losses) / baseline_losses.min() - 1:+.1%}",
            f"{usage.seconds:.1f} s",
            ", ".join(sorted(selected_models)),
        ]


def simulate_decisions(seed: int, scale: int, weights: dict[str, float] = NAVY_RULES.weights) -> Table:
    """Return a simulated detailer's decisions on `scale` data sets of the paper's size."""
    rng = np.random.default_rng(seed)
    detailer = SimulatedDetailer(weights, rng)
    frames = [
        pd.DataFrame(detailer.sample_decisions(generate_navy_offers(rng, prefix=f"{seed}_{index}_")).to_dict())
        for index in range(scale)
    ]
    return Table.parse(pd.concat(frames))


def train_on_simulations(model_kind: Any, scale: int) -> list[Scorer]:
    """Return one trained model for each seed."""
    rules = NAVY_RULES.model_copy(update={"training": Training(model=model_kind)})
    return [train(simulate_decisions(seed, scale), rules) for seed in range(SEED_COUNT)]


def train_on_noise() -> Scorer:
    """Return a model whose only feature is random."""
    columns = simulate_decisions(0, 1).to_dict()
    noise = np.random.default_rng(0).random(len(columns["candidate"]))
    rules = Rules(exclude=[*NAVY_RULES.soft, "candidate"], training=Training(model="logistic"))
    return train(Table.from_columns(columns | {"noise": noise}), rules)


def format_max_weight_error(scorers: list[Scorer]) -> str:
    """Return the largest difference between a fitted weight and the simulated detailer's."""
    errors = [
        abs(scorer.summary.weights[name] - weight) for scorer in scorers for name, weight in NAVY_RULES.weights.items()
    ]
    return f"{max(errors):.3f}"


def compare_models_on_simulation(_: Namespace) -> Rows:
    """Train on 1,277 simulated pairs and test on ten times as many, as the mean of five seeds."""
    yield ["model", "log loss", "top-1", "row accuracy", "largest weight error", "with ten times the decisions"]
    test_sets = parse_choice_sets(simulate_decisions(TEST_SEED, 10), has_choices=True)
    yield ["always no", "", "", f"{1 - test_sets.chosen.mean():.1%}", "", ""]
    scorers_by_kind = {"random feature": [train_on_noise()], "declared": [build_declared_scorer(NAVY_RULES)]}
    scorers_by_kind |= {kind: train_on_simulations(kind, 1) for kind in ("logistic", "mlp", "logit", "trees", "auto")}
    for kind, scorers in scorers_by_kind.items():
        metrics = [scorer.compute_metrics(test_sets) for scorer in scorers]
        weight_errors = ["", ""]
        if kind == "logistic":
            weight_errors = [format_max_weight_error(scorers), format_max_weight_error(train_on_simulations(kind, 10))]
        yield [
            kind,
            f"{fmean(metric.log_loss for metric in metrics):.3f}",
            f"{fmean(metric.top1 for metric in metrics):.1%}",
            f"{fmean(metric.correct for metric in metrics):.1%}",
            *weight_errors,
        ]


def measure_drift_recovery(_: Namespace) -> Rows:
    """Change the simulated detailer's weights after 400 decisions, and give the losses under the new weights."""
    yield ["decisions since", "serving", "log loss", "the true model's", "top-1", "change detected after"]
    rng = np.random.default_rng(0)
    detailer = SimulatedDetailer(NAVY_RULES.weights, rng)
    advisors = LocalAdvisors()
    advisors.create("navy", NAVY_RULES)

    test_sets = parse_choice_sets(simulate_decisions(TEST_SEED, 10, CHANGED_WEIGHTS), has_choices=True)
    true_probabilities = SimulatedDetailer(CHANGED_WEIGHTS, rng).compute_choice_probabilities(test_sets)
    sum_by_case = partial(np.bincount, test_sets.case_indices)
    likelihoods = np.where(
        sum_by_case(test_sets.chosen) > 0,
        sum_by_case(true_probabilities * test_sets.chosen),
        1 - sum_by_case(true_probabilities),
    )
    true_log_loss = -np.log(likelihoods).mean()

    cases = (
        case
        for index in range(3)
        for case in build_choice_sets(generate_navy_offers(rng, prefix=f"{index}_"), NAVY_RULES)[0].iterate_cases()
    )
    for count_since_change, case in zip(range(-399, 401), cases, strict=False):
        (ranking,) = advisors.rank("navy", Offers(cases=case.to_table()))
        choices = detailer.sample_choices(case)
        chosen = [name for name, is_chosen in zip(case.candidates, choices, strict=True) if is_chosen]
        advisors.submit_feedback("navy", Feedback(ranking_id=ranking.id, chosen=chosen))
        advisors.wait()  # A real detailer is slower than retraining.
        detailer.shift_weights(CHANGED_WEIGHTS, count_since_change >= 0)
        if count_since_change in (0, 50, 100, 150, 200, 400):
            overview = advisors.list_models("navy")
            metrics = advisors.get_repository("navy").serving_scorer.compute_metrics(test_sets)
            yield [
                str(count_since_change),
                str(overview.serving),
                f"{metrics.log_loss:.3f}",
                f"{true_log_loss:.3f}",
                f"{metrics.top1:.1%}",
                str(overview.drift.after) if overview.drift else "",
            ]


def generate_decision_frame(rng: np.random.Generator, case_count: int, candidate_count: int) -> Any:
    """Return decisions with eight numeric and two categorical features, chosen by a nonlinear random utility."""
    row_count = case_count * candidate_count
    case_indices = np.arange(case_count).repeat(candidate_count)
    frame = pd.DataFrame(rng.normal(size=(row_count, 8)).round(4), columns=[f"x{index}" for index in range(8)])
    frame["colour"] = rng.choice(list("abcdef"), row_count)
    frame["shape"] = rng.choice(list("uvwxyz"), row_count)
    frame["case"] = case_indices
    frame["person"] = case_indices // 4
    frame["candidate"] = [f"c{index}" for index in rng.permutation(candidate_count)] * case_count
    utilities = frame.x0 + frame.x1 * frame.x2 + np.sin(2 * frame.x3) + frame.x4.where(frame.colour == "a", 0)
    utilities += rng.gumbel(size=row_count)
    return frame.assign(chosen=(utilities == utilities.groupby(case_indices).transform("max")).astype(int))


def time_calls(
    calls: Mapping[str, Callable[[int], object]], request_count: int, seconds_by_label: dict[str, list[float]]
) -> None:
    """Time each call on each request index, and append the times to `seconds_by_label`."""
    for label, call in calls.items():
        seconds_by_label[label] += [measure_seconds(partial(call, index)) for index in range(request_count)]


def measure_ranking_latency(_: Namespace) -> Rows:
    """Rank 100 candidates with ten features, stored durably. Target: 5 times a bare call, or 10 during training."""
    yield ["call", "median", "× bare", "p99", "while retraining", "× bare"]
    rng = np.random.default_rng(0)
    history = Table.parse(generate_decision_frame(rng, 5000, 5))
    offers = [
        Offers(cases=Table.parse(generate_decision_frame(rng, 1, 100).drop(columns=["chosen", "case", "person"])))
        for _ in range(50)
    ]
    idle_seconds = defaultdict[str, list[float]](list)
    training_seconds = defaultdict[str, list[float]](list)
    with (
        start_service() as address,
        start_echo_server() as echo_address,
        Client(address) as client,
        grpc.insecure_channel(address) as channel,
        grpc.insecure_channel(echo_address) as echo_channel,
    ):
        call_echo: Any = echo_channel.unary_unary(ECHO_METHOD)
        stub = advisor_pb2_grpc.AdvisorServiceStub(channel)
        client.advisors.create("a", Rules(retrain_after=0))
        client.advisors.import_decisions("a", history)
        scorer = train(history)
        model_kind = client.advisors.retrain("a").summary.model
        requests = [encode_message(advisor_pb2.RankRequest, advisor="a", offers=offer) for offer in offers]
        calls: dict[str, Callable[[int], object]] = {
            BASELINE_LABEL: lambda index: call_echo(requests[index].SerializeToString()),
            f"Rank by {model_kind}, generated stub": lambda index: stub.Rank(requests[index]),
            "the same, typed client": lambda index: client.advisors.rank("a", offers[index]),
            "in Python, not stored": lambda index: list(rank(scorer, offers[index])),
        }
        for _repetition in range(20):
            time_calls(calls, len(offers), idle_seconds)
        training_thread = Thread(target=client.advisors.retrain, args=["a"])
        training_thread.start()
        while training_thread.is_alive():
            time_calls(calls, len(offers), training_seconds)

    baseline_seconds = median(idle_seconds[BASELINE_LABEL])
    for label, seconds in idle_seconds.items():
        yield [
            label,
            format_milliseconds(median(seconds)),
            f"{median(seconds) / baseline_seconds:.1f}",
            format_milliseconds(float(np.quantile(seconds, 0.99))),
            format_milliseconds(median(training_seconds[label])),
            f"{median(training_seconds[label]) / baseline_seconds:.1f}",
        ]


def measure_scaling(_: Namespace) -> Rows:
    """Time whole commands on ten features and five candidates a case. Target: a million rows train within 2 GB."""
    yield ["rows", "train", "peak", "rank", "peak", "assign", "peak"]
    for row_count in (10_000, 100_000, 1_000_000):
        columns = [f"{row_count:,}"]
        with TemporaryDirectory() as directory:
            data_path = f"{directory}/data.csv"
            model_path = f"{directory}/model.json"
            generate_decision_frame(np.random.default_rng(0), row_count // 5, 5).to_csv(data_path, index=False)
            for arguments in (
                ["train", data_path, "--out", model_path],
                ["rank", model_path, data_path],
                ["assign", model_path, data_path, "--capacity", str(row_count // 30)],
            ):
                usage = measure_process([*CLI_COMMAND, "advisor", *arguments])
                columns += [f"{usage.seconds:.1f} s", f"{usage.peak_megabytes:,.0f} MB"]
        yield columns


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--choices", type=Path, help="a directory of decision files")
    sections = {
        "choices": compare_on_public_data,
        "paper": compare_models_on_simulation,
        "drift": measure_drift_recovery,
        "ranking": measure_ranking_latency,
        "size": measure_scaling,
    }
    run_sections(parser, sections, {"choices": "choices"})
