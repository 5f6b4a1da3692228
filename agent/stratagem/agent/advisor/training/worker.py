"""Runs `train_challenger` in a low-priority subprocess, which shares no GIL with the caller and frees all its memory.

The processes exchange lines of JSON through temporary files, so the caller never blocks on a pipe and never holds
the whole history in memory.

- Standard input: the holdout size, the rules, the champion, and then the keys and the record of each batch.
- Standard output: the challenger's model and its version or, on failure, one line with the error code and message.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from stratagem.agent.advisor.messages import Version
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.advisor.scorer import Scorer
from stratagem.agent.advisor.serialization import StoredBatch, load_decision_history
from stratagem.agent.advisor.training.champion_challenger import Challenger, train_challenger
from stratagem.agent.errors import Cancelled, StratagemError, restore_error
from stratagem.agent.runtime.cancellation import CancellationToken

_POLL_INTERVAL_SECONDS = 0.02
_LOWEST_PRIORITY_NICENESS = 19
_THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LOKY_MAX_CPU_COUNT")


class TrainingJob(NamedTuple):
    """The input of the subprocess.

    Attributes:
        holdout_size: The number of latest decisions on which the models are compared.
        rules: The rules, with the training options.
        champion: The model that is serving.
        batches: All stored decisions, the oldest first.
    """

    holdout_size: int
    rules: Rules
    champion: Scorer
    batches: Iterable[StoredBatch]


def train_in_subprocess(job: TrainingJob, token: CancellationToken, is_background: bool) -> Challenger:
    """Run `job` and wait for its result.

    Args:
        job: The input.
        token: A stop request kills the subprocess.
        is_background: Whether to leave one CPU core to the caller.

    Raises:
        Cancelled: If a stop was requested.
        StratagemError: The error of `train_challenger`, or the base class if the subprocess crashed.
    """
    environment = dict(os.environ)
    if is_background:
        thread_count = max((os.cpu_count() or 1) - 1, 1)
        environment |= dict.fromkeys(_THREAD_LIMIT_VARIABLES, str(thread_count))
    with TemporaryFile() as input_file, TemporaryFile() as output_file:
        input_file.writelines(_serialize_job(job))
        input_file.seek(0)
        _run_worker(input_file, output_file, environment, token)
        output_file.seek(0)
        lines = output_file.readlines()
    if len(lines) == 1:
        code, message = json.loads(lines[0])
        raise restore_error(code, message)
    scorer_line, version_line = lines
    return Challenger(Scorer.parse_text(scorer_line), Version.model_validate_json(version_line))


def main() -> None:
    """Run the job on standard input. This is the entry point of the subprocess."""
    job = _deserialize_job(sys.stdin.buffer)
    history = load_decision_history(job.batches, job.holdout_size)
    try:
        challenger = train_challenger(history, job.holdout_size, job.rules, job.champion)
        lines = [challenger.scorer.model_dump_json(), challenger.version.model_dump_json()]
    except StratagemError as error:
        lines = [json.dumps([error.code, str(error)])]
    sys.stdout.buffer.write("\n".join(lines).encode())


def _run_worker(
    input_file: IO[bytes], output_file: IO[bytes], environment: dict[str, str], token: CancellationToken
) -> None:
    """Start the subprocess and wait until it has exited successfully."""
    # -P keeps the working directory off the module search path.
    command = [sys.executable, "-Pc", f"from {__name__} import main; main()"]
    with subprocess.Popen(command, stdin=input_file, stdout=output_file, env=environment) as process:
        with suppress(AttributeError, OSError):  # Not every platform has process priorities.
            os.setpriority(os.PRIO_PROCESS, process.pid, _LOWEST_PRIORITY_NICENESS)
        while process.poll() is None:
            if token.wait_for_stop(_POLL_INTERVAL_SECONDS):
                process.kill()
                raise Cancelled("the request was cancelled before training finished; retry it")
    if process.returncode:
        raise StratagemError(
            f"the training process exited with status {process.returncode}; check the log and the available memory"
        )


def _serialize_job(job: TrainingJob) -> Iterator[bytes]:
    for line in (json.dumps(job.holdout_size), job.rules.model_dump_json(), job.champion.model_dump_json()):
        yield f"{line}\n".encode()
    for batch in job.batches:
        yield f"{json.dumps(batch.keys)}\n{batch.record}\n".encode()


def _deserialize_job(lines: Iterator[bytes]) -> TrainingJob:
    """Read the header of a job. Its batches are read lazily from the remaining lines."""
    holdout_size = json.loads(next(lines))
    rules = Rules.model_validate_json(next(lines))
    champion = Scorer.parse_text(next(lines))
    batches = (StoredBatch(json.loads(keys_line), next(lines).decode()) for keys_line in lines)
    return TrainingJob(holdout_size, rules, champion, batches)
