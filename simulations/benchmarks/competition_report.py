"""The tables of competition_scores.py: normalized scores, decision times, and comparisons with baseline policies.

A domain's score is Σ(return − baseline) / Σ(reference − baseline) over its instances, and a suite's score is the mean
of its domains' scores, each capped at `MAX_DOMAIN_SCORE`. Standard errors cover the sampling error of our own returns,
not that of the published ones.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from math import hypot, isnan, nan, sqrt
from operator import attrgetter
from statistics import fmean, median, stdev
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from harness import Rows, format_milliseconds, is_overrun
from rddl_episodes import EpisodeResult

MAX_DOMAIN_SCORE = 1.5
TUNED_INSTANCES = (1, 5, 10)
TUNED_DOMAINS = (
    "AcademicAdvising",
    "Elevators",
    "GameOfLife",
    "Navigation",
    "SysAdmin",
    "Tamarisk",
    "TriangleTireworld",
    "Wildfire",
)

type PlayerName = Literal["agent", "no-op", "random"]
type References = Mapping[str, Any]  # The contents of references.json, by domain.


class EpisodeSpec(BaseModel, frozen=True):
    """What determines an episode.

    Attributes:
        domain: The domain's directory, such as `IPPC2011/SysAdmin/MDP`.
        instance: The instance number.
        seed: The seed of the environment and of the player.
        player: The policy that acts.
        seconds: The time limit of each decision; 0 for a baseline policy.
        solve_seconds: The time limit of the offline `solve` that the run starts from; 0 for none.
    """

    domain: str
    instance: int
    seed: int
    player: PlayerName = "agent"
    seconds: float = 0
    solve_seconds: float = 0


class EpisodeRecord(BaseModel):
    """A line of the results file. `load_seconds` is the time to parse, ground and compile the instance."""

    spec: EpisodeSpec
    result: EpisodeResult
    load_seconds: float


class Estimate(NamedTuple):
    """A mean with its standard error, which is NaN if an instance has only one episode."""

    mean: float
    stderr: float

    def format(self, digit_count: int) -> str:
        """Return `mean ± stderr`, with `digit_count` decimals."""
        mean = f"{self.mean:,.{digit_count}f}"
        return mean if isnan(self.stderr) else f"{mean} ± {self.stderr:,.{digit_count}f}"


type ReturnGetter = Callable[[EpisodeRecord], float]

_get_total_reward: ReturnGetter = attrgetter("result.total_reward")
_get_estimated_return: ReturnGetter = attrgetter("result.estimated_return")


def estimate_return(records: Sequence[EpisodeRecord], get_return: ReturnGetter = _get_total_reward) -> Estimate:
    """Return the mean return of episodes of one instance."""
    return _estimate_mean([get_return(record) for record in records])


def compute_domain_score(
    records: Sequence[EpisodeRecord], references: References, get_return: ReturnGetter = _get_total_reward
) -> Estimate | None:
    """Return the uncapped score of one domain's episodes, or None if no reference exceeds its baseline."""
    gain = 0.0
    reference_gain = 0.0
    stderr = 0.0
    for instance, instance_records in _group_records(records, lambda spec: spec.instance).items():
        published = references[records[0].spec.domain]["instances"][str(instance)]
        estimate = estimate_return(instance_records, get_return)
        gain += estimate.mean - published["baseline"]
        reference_gain += published["reference"] - published["baseline"]
        stderr = hypot(stderr, estimate.stderr)
    return Estimate(gain / reference_gain, stderr / reference_gain) if reference_gain > 0 else None


def compute_suite_score(records: Sequence[EpisodeRecord], references: References) -> Estimate | None:
    """Return the mean of the capped domain scores, or None if no domain has a score."""
    domains = _group_records(records, lambda spec: spec.domain).values()
    scores = [score for domain_records in domains if (score := compute_domain_score(domain_records, references))]
    if not scores:
        return None
    return _average_estimates([score._replace(mean=min(score.mean, MAX_DOMAIN_SCORE)) for score in scores])


def tabulate_scores(records: Sequence[EpisodeRecord], references: References) -> Rows:
    """Score each domain and the suite: on all instances, on those that may be tuned on, and on the others."""
    yield ["domain", "episodes", "score", "tuned", "untuned"]
    for domain, domain_records in _group_records(records, lambda spec: spec.domain).items():
        yield _format_score_row(get_domain_name(domain), domain_records, references, compute_domain_score)
    untuned_records = [record for record in records if get_domain_name(record.spec.domain) not in TUNED_DOMAINS]
    if untuned_records:
        yield _format_score_row("untuned domains", untuned_records, references, compute_suite_score)
    yield _format_score_row("suite", records, references, compute_suite_score)


def tabulate_score_gains(
    records: Sequence[EpisodeRecord], baseline_records: Iterable[EpisodeRecord], references: References
) -> Rows:
    """Give each domain's and the suite's gain in score over the baseline's episodes with the same seeds.

    A domain's gain is not capped. The suite's is the mean of the gains in the capped scores.
    """
    baseline_by_key = {_get_scenario_key(record.spec): record for record in baseline_records}
    paired_records = [record for record in records if _get_scenario_key(record.spec) in baseline_by_key]
    pairs_by_domain = {
        domain: [(record, baseline_by_key[_get_scenario_key(record.spec)]) for record in group]
        for domain, group in _group_records(paired_records, lambda spec: spec.domain).items()
    }
    columns: dict[str, ReturnGetter] = {"gain by returns": _get_total_reward}
    if all(_get_estimated_return(record) is not None for pairs in pairs_by_domain.values() for record in chain(*pairs)):
        columns["gain by estimates"] = _get_estimated_return
    yield ["domain", "pairs", *columns]
    capped_gains: dict[str, list[Estimate]] = {label: [] for label in columns}
    for domain, pairs in pairs_by_domain.items():
        row = [get_domain_name(domain), str(len(pairs))]
        for label, get_return in columns.items():
            gain, capped_gain = _compute_score_gains(pairs, references, get_return)
            capped_gains[label].append(capped_gain)
            row.append(gain.format(3))
        yield row
    yield ["suite", str(len(paired_records)), *(_average_estimates(gains).format(3) for gains in capped_gains.values())]


def tabulate_returns(records: Sequence[EpisodeRecord], references: References) -> Rows:
    """List each instance's mean return beside the published ones."""
    yield ["domain", "instance", "episodes", "return", "baseline", "reference"]
    for (domain, instance), group in _group_records(records, lambda spec: (spec.domain, spec.instance)).items():
        published = references[domain]["instances"][str(instance)]
        row = [get_domain_name(domain), str(instance), str(len(group)), estimate_return(group).format(1)]
        yield [*row, f"{published['baseline']:,.1f}", f"{published['reference']:,.1f}"]


def tabulate_baseline_comparison(records: Sequence[EpisodeRecord]) -> Rows:
    """Compare each instance's mean return with those of the no-op and the random legal policy."""
    yield ["domain", "instance", "episodes", "agent", "no-op", "random", "over the better"]
    for (domain, instance), group in _group_records(records, lambda spec: (spec.domain, spec.instance)).items():
        players = _group_records(group, lambda spec: spec.player)
        if not players.keys() >= {"agent", "no-op", "random"}:
            continue
        agent = estimate_return(players["agent"])
        noop = estimate_return(players["no-op"])
        random = estimate_return(players["random"])
        is_noop_legal = not any(record.result.illegal_count for record in players["no-op"])
        baseline = noop if is_noop_legal and noop.mean > random.mean else random
        yield [
            get_domain_name(domain),
            str(instance),
            str(len(players["agent"])),
            agent.format(1),
            noop.format(1) if is_noop_legal else "illegal",
            random.format(1),
            Estimate(agent.mean - baseline.mean, hypot(agent.stderr, baseline.stderr)).format(1),
        ]


def tabulate_decisions(records: Sequence[EpisodeRecord]) -> Rows:
    """Count the agent's illegal actions and overruns, and give the longest times to load a mission and start a run."""
    yield ["domain", "decisions", "illegal", "load", "start", "median", "longest", "overruns", "by CPU time"]
    agent_records = [record for record in records if record.spec.player == "agent"]
    for domain, group in _group_records(agent_records, lambda spec: spec.domain).items():
        yield _format_decision_row(get_domain_name(domain), group)
    if agent_records:
        yield _format_decision_row("suite", agent_records)


def get_domain_name(domain: str) -> str:
    """Return the name of a domain without its competition and its suite."""
    return domain.split("/")[1]


def _get_scenario_key(spec: EpisodeSpec) -> tuple[str, int, int]:
    return spec.domain, spec.instance, spec.seed


def _compute_score_gains(
    pairs: Sequence[tuple[EpisodeRecord, EpisodeRecord]], references: References, get_return: ReturnGetter
) -> tuple[Estimate, Estimate]:
    """Return the gain in one domain's score of each pair's first episode over its second: uncapped, and capped."""
    differences = defaultdict(list)
    for record, baseline in pairs:
        differences[record.spec.instance].append(get_return(record) - get_return(baseline))
    published = [references[pairs[0][0].spec.domain]["instances"][str(instance)] for instance in differences]
    scale = 1 / sum(returns["reference"] - returns["baseline"] for returns in published)
    estimates = [_estimate_mean(values) for values in differences.values()]
    gain = Estimate(scale * sum(mean for mean, _ in estimates), scale * hypot(*(stderr for _, stderr in estimates)))
    baseline_score = compute_domain_score([baseline for _, baseline in pairs], references, get_return)
    assert baseline_score is not None
    scores = (baseline_score.mean, baseline_score.mean + gain.mean)
    if min(scores) >= MAX_DOMAIN_SCORE:
        return gain, Estimate(0.0, 0.0)
    return gain, gain._replace(mean=min(scores[1], MAX_DOMAIN_SCORE) - min(scores[0], MAX_DOMAIN_SCORE))


def _estimate_mean(values: Sequence[float]) -> Estimate:
    return Estimate(fmean(values), stdev(values) / sqrt(len(values)) if len(values) > 1 else nan)


def _average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of independent `estimates`."""
    return Estimate(fmean(mean for mean, _ in estimates), hypot(*(stderr for _, stderr in estimates)) / len(estimates))


def _format_score_row(
    label: str,
    records: Sequence[EpisodeRecord],
    references: References,
    compute_score: Callable[[Sequence[EpisodeRecord], References], Estimate | None],
) -> list[str]:
    groups = _group_records(records, _is_tuned)
    scores = [compute_score(group, references) for group in (records, groups.get(True, []), groups.get(False, []))]
    return [label, str(len(records)), *(score.format(2) if score else "" for score in scores)]


def _format_decision_row(label: str, records: Sequence[EpisodeRecord]) -> list[str]:
    time_limit = records[0].spec.seconds
    durations = [seconds for record in records for seconds in record.result.decision_seconds]
    cpu_durations = [seconds for record in records for seconds in record.result.decision_cpu_seconds]
    return [
        label,
        f"{len(durations):,}",
        str(sum(record.result.illegal_count for record in records)),
        format_milliseconds(max(record.load_seconds for record in records)),
        format_milliseconds(max(record.result.start_seconds for record in records)),
        format_milliseconds(median(durations)),
        format_milliseconds(max(durations)),
        _format_overruns(durations, time_limit),
        _format_overruns(cpu_durations, time_limit),
    ]


def _format_overruns(durations: Sequence[float], time_limit: float) -> str:
    overrun_count = sum(is_overrun(seconds, time_limit) for seconds in durations)
    return f"{overrun_count} ({overrun_count / len(durations):.2%})"


def _is_tuned(spec: EpisodeSpec) -> bool:
    return get_domain_name(spec.domain) in TUNED_DOMAINS and spec.instance in TUNED_INSTANCES


def _group_records[Key](
    records: Iterable[EpisodeRecord], get_key: Callable[[EpisodeSpec], Key]
) -> dict[Key, list[EpisodeRecord]]:
    groups = defaultdict(list)
    for record in records:
        groups[get_key(record.spec)].append(record)
    return dict(groups)
