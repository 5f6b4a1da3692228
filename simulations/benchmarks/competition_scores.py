"""Scores of the online agent on the planning competitions, with pyRDDLGym as the environment.

uv run python simulations/benchmarks/competition_scores.py MDP POMDP 2018 --references FILE --results FILE [OPTIONS]

Each episode is appended to the results file, and is not played again. Repeat the command to resume a pass, with more
`--episodes` to extend it, or with `--report-only` to print its tables. Use a new file after a change to the agent.
Each episode runs on one core in a process of its own, so it finds no solution in a cache.

With `--solve`, each instance is first solved offline, once, and all its episodes start from that policy. The policy
files are kept in a directory beside the results file. The workers divide the cores among them for solving.

With `--estimate DIRECTORY`, each episode also gets a low-variance estimate of its policy's value (see
`return_estimation`). `--baseline FILE` compares the episodes with those of the same seeds in another results file.
"""

import multiprocessing
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from time import perf_counter

from pydantic_core import from_json
from threadpoolctl import threadpool_limits

from competition_report import (
    EpisodeRecord,
    EpisodeSpec,
    References,
    tabulate_baseline_comparison,
    tabulate_decisions,
    tabulate_returns,
    tabulate_score_gains,
    tabulate_scores,
)
from rddl_episodes import play_episode, play_noop_episode, play_random_episode
from rddl_oracle import (
    COMPETITION_DIRECTORY,
    DOMAIN_FILE_NAME,
    RddlOracle,
    find_competition_instances,
    get_instance_number,
)
from return_estimation import ReferencePolicy
from stratagem.agent import LocalAgent, Settings, load_mission
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.runtime.cpu import count_cpus
from stratagem.cli.rendering.tables import format_table

SCORED_SUITES = ("MDP", "POMDP")
BASELINE_SUITE = "2018"  # It has no published returns.
BASELINE_SUITE_INSTANCES = "1,5,10"
_WARMUP_INSTANCE = COMPETITION_DIRECTORY / "IPPC2011/SysAdmin/POMDP/instance1.rddl"  # It is in no suite.
_SEEDS_PER_INSTANCE = 10**6  # Instances get different seeds, so that their returns are independent.

type Episodes = Mapping[EpisodeSpec, Path]  # The instance file of each episode, in the order of play.


def list_episodes(suite: str, options: Namespace, references: References) -> Episodes:
    """Return the selected episodes of `suite`: one of every instance, then a second one of every instance, etc."""
    is_scored = suite in SCORED_SUITES
    numbers = options.instances or ("" if is_scored else BASELINE_SUITE_INSTANCES)
    episodes = {}
    instances = find_competition_instances(options.domains.split(","), numbers)
    for seed in range(options.seed, options.seed + options.episodes):
        for domain, paths in instances.items():
            if not (domain in references and domain.endswith(f"/{suite}") if is_scored else suite in domain):
                continue
            for path in paths:
                spec = EpisodeSpec(domain=domain, instance=get_instance_number(path), seed=seed)
                episodes[spec.model_copy(update={"seconds": options.seconds, "solve_seconds": options.solve})] = path
                for player in () if is_scored else ("no-op", "random"):
                    episodes[spec.model_copy(update={"player": player})] = path
    return episodes


def get_policy_path(spec: EpisodeSpec, results_file: Path) -> Path | None:
    """Return the policy file that the episode starts from, or None if it has no offline work."""
    if not spec.solve_seconds:
        return None
    file_name = f"{spec.domain.replace('/', '-')}-{spec.instance}-{spec.solve_seconds:g}s.json"
    return results_file.with_name(f"{results_file.name}.policies") / file_name


def save_policy(instance: Path, settings: Settings, policy_path: Path) -> None:
    """Solve an instance offline, and write its policy file. An interrupted call leaves none."""
    solution = LocalAgent().solve(load_mission(instance.with_name(DOMAIN_FILE_NAME), instance=instance), settings)
    policy_path.parent.mkdir(exist_ok=True)
    temporary_path = policy_path.with_suffix(".tmp")
    solution.save(temporary_path)
    temporary_path.replace(policy_path)


def get_reference_path(spec: EpisodeSpec, directory: Path | None) -> Path | None:
    """Return the file of the instance's reference policy in `directory`, or None if the episode needs none."""
    if directory is None or spec.player != "agent":
        return None
    return directory / f"{spec.domain.replace('/', '-')}-{spec.instance}.npz"


def save_reference(instance: Path, reference_path: Path) -> None:
    """Train the reference policy of an instance, and write its file."""
    reference_path.parent.mkdir(exist_ok=True)
    mission = load_mission(instance.with_name(DOMAIN_FILE_NAME), instance=instance)
    ReferencePolicy.train(mission).save_network(reference_path)


def record_episode(spec: EpisodeSpec, instance: Path, results_file: Path, reference_path: Path | None) -> None:
    """Play an episode, and append its record to `results_file`."""
    domain_file = instance.with_name(DOMAIN_FILE_NAME)
    seed = spec.instance * _SEEDS_PER_INSTANCE + spec.seed
    oracle = RddlOracle(domain_file, instance, seed)
    load_seconds = 0.0
    if spec.player == "no-op":
        result = play_noop_episode(oracle)
    else:
        start_time = perf_counter()
        mission = load_mission(domain_file, instance=instance)
        model = compile_mission(mission)
        load_seconds = perf_counter() - start_time
        if spec.player == "random":
            result = play_random_episode(model, oracle, seed)
        else:
            settings = Settings(seconds=spec.seconds, seed=seed, cores=1)
            policy_path = get_policy_path(spec, results_file)
            reference = ReferencePolicy.load_network(mission, reference_path) if reference_path else None
            result = play_episode(LocalAgent(), mission, oracle, settings, policy_path, reference)
    record = EpisodeRecord(spec=spec, result=result, load_seconds=load_seconds)
    with results_file.open("ab", buffering=0) as file:  # One write, so that the workers' lines do not interleave.
        file.write(f"{record.model_dump_json()}\n".encode())


def record_episodes(
    episodes: Episodes, results_file: Path, reference_directory: Path | None, worker_count: int
) -> None:
    """Compute the missing policy files, and then play the episodes. A failed episode leaves no record."""
    _warm_up_process()
    core_count = max(count_cpus() // worker_count, 1)
    solve_jobs = {
        path: partial(save_policy, instance, Settings(seconds=spec.solve_seconds, cores=core_count), path)
        for spec, instance in episodes.items()
        if (path := get_policy_path(spec, results_file)) and not path.exists()
    }
    _run_in_processes(solve_jobs.items(), worker_count)
    reference_paths = {spec: get_reference_path(spec, reference_directory) for spec in episodes}
    reference_jobs = {
        path: partial(save_reference, episodes[spec], path)
        for spec, path in reference_paths.items()
        if path and not path.exists()
    }
    _run_in_processes(reference_jobs.items(), worker_count)
    episode_jobs = (
        (spec, partial(record_episode, spec, instance, results_file, reference_paths[spec]))
        for spec, instance in episodes.items()
    )
    _run_in_processes(episode_jobs, worker_count)


def read_records(results_file: Path) -> dict[EpisodeSpec, EpisodeRecord]:
    """Return the records in `results_file`, which need not exist."""
    lines = results_file.read_text().splitlines() if results_file.exists() else []
    return {record.spec: record for record in map(EpisodeRecord.model_validate_json, lines)}


def print_report(suite: str, records: list[EpisodeRecord], references: References, options: Namespace) -> None:
    """Print the tables of one suite."""
    tables = [tabulate_scores(records, references) if suite in SCORED_SUITES else tabulate_baseline_comparison(records)]
    if options.baseline and suite in SCORED_SUITES:
        tables.append(tabulate_score_gains(records, read_records(options.baseline).values(), references))
    if options.returns and suite in SCORED_SUITES:
        tables.insert(0, tabulate_returns(records, references))
    tables.append(tabulate_decisions(records))
    print(suite, *map(format_table, tables), sep="\n\n", end="\n\n")


def _warm_up_process() -> None:
    """Load the kernels, both parsers and the modules of a run once, for all the forked processes."""
    domain_file = _WARMUP_INSTANCE.with_name(DOMAIN_FILE_NAME)
    oracle = RddlOracle(domain_file, _WARMUP_INSTANCE, seed=0)
    oracle.take_step({})
    LocalAgent().start_run(load_mission(domain_file, instance=_WARMUP_INSTANCE), Settings(seconds=0.05, cores=1))
    threadpool_limits(1)


def _run_in_processes(jobs: Iterable[tuple[object, Callable[[], None]]], worker_count: int) -> None:
    """Call each job in a forked process, `worker_count` at a time. A job's key names it in a traceback."""
    context = multiprocessing.get_context("fork")
    workers: dict[int, BaseProcess] = {}
    for key, job in jobs:
        worker = context.Process(target=job, name=str(key))
        worker.start()
        workers[worker.sentinel] = worker
        _wait_for_workers(workers, worker_count - 1)
    _wait_for_workers(workers, 0)


def _wait_for_workers(workers: dict[int, BaseProcess], max_count: int) -> None:
    """Remove finished processes from `workers`, which maps sentinels to processes, until at most `max_count` remain."""
    while len(workers) > max_count:
        for sentinel in workers.keys() & wait(list(workers)):
            workers.pop(sentinel).join()


def _parse_options() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=[*SCORED_SUITES, BASELINE_SUITE])
    parser.add_argument("--references", type=Path, help="references.json: the published returns of MDP and POMDP")
    parser.add_argument("--results", type=Path, required=True, help="the JSON Lines file of the episodes")
    parser.add_argument("--domains", default="", help="comma-separated parts of domain names; by default all")
    parser.add_argument("--instances", help="comma-separated numbers; by default all, and 1,5,10 for 2018")
    parser.add_argument("--episodes", type=int, default=10, help="for each instance, with the recorded ones")
    parser.add_argument("--seconds", type=float, default=0.1, help="the time limit of each decision")
    parser.add_argument("--solve", type=float, default=0, help="the seconds of offline work for each instance")
    parser.add_argument("--seed", type=int, default=0, help="of the first episode; each further one adds 1")
    parser.add_argument("--workers", type=int, default=1, help="the number of episodes to play at the same time")
    parser.add_argument("--estimate", type=Path, help="the directory of the reference policies, to estimate returns")
    parser.add_argument("--baseline", type=Path, help="a results file with one episode for each instance and seed")
    parser.add_argument("--report-only", action="store_true", help="report the recorded episodes, and play none")
    parser.add_argument("--returns", action="store_true", help="also print each instance's mean return")
    options = parser.parse_args()
    if not options.references and set(options.suites) & set(SCORED_SUITES):
        parser.error("the MDP and POMDP suites need --references FILE")
    if min(options.workers, options.episodes, options.seconds) <= 0 or options.solve < 0:
        parser.error("--workers, --episodes and --seconds must be positive, and --solve must not be negative")
    return options


def main() -> None:
    """Play the selected episodes that have no record, and report all the selected ones."""
    options = _parse_options()
    references = from_json(options.references.read_bytes()) if options.references else {}
    suites = {suite: list_episodes(suite, options, references) for suite in options.suites}
    episodes = {spec: path for suite in suites.values() for spec, path in suite.items()}
    if not episodes:
        sys.exit("--domains and --instances select no instance of these suites")
    records = read_records(options.results)
    pending = {spec: episodes[spec] for spec in sorted(episodes, key=lambda spec: spec.seed) if spec not in records}
    if pending and not options.report_only:
        record_episodes(pending, options.results, options.estimate, options.workers)
        records = read_records(options.results)
    for suite, specs in suites.items():
        if suite_records := [records[spec] for spec in specs if spec in records]:
            print_report(suite, suite_records, references, options)
    if missing_count := len(episodes.keys() - records.keys()):
        sys.exit(f"{missing_count} of the {len(episodes)} selected episodes have no record")


if __name__ == "__main__":
    main()
