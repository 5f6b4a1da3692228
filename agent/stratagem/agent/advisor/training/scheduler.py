"""Retrains advisors on request, or in background threads once `Rules.retrain_after` new decisions have arrived.

In one process, each advisor has at most one training at a time. A training works on a snapshot and holds no lock on
the advisor's state, so its result is validated against the current state before it is committed.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock, Semaphore, Thread

from stratagem.agent.advisor.events import ModelTrained
from stratagem.agent.advisor.messages import Version
from stratagem.agent.advisor.repository import AdvisorRepository, Transaction, make_not_found_error
from stratagem.agent.advisor.training.champion_challenger import compute_holdout_size
from stratagem.agent.advisor.training.worker import TrainingJob, train_in_subprocess
from stratagem.agent.errors import Cancelled, NotFound, StratagemError
from stratagem.agent.runtime.cancellation import CancellationToken

_MAX_BACKGROUND_TRAINING_COUNT = 2  # At a time, over all advisors and tenants of this process.
_CANCELLATION_POLL_SECONDS = 0.02

_background_slots = Semaphore(_MAX_BACKGROUND_TRAINING_COUNT)
_logger = logging.getLogger("stratagem")


class RetrainingScheduler:
    """Runs one background thread for each advisor whose retraining is due."""

    def __init__(self) -> None:
        self._threads: dict[str, Thread] = {}
        self._lock = Lock()
        self._token = CancellationToken()

    @property
    def is_busy(self) -> bool:
        """Whether any advisor has a background thread."""
        return bool(self._threads)

    def is_scheduled(self, name: str) -> bool:
        """Return whether the advisor `name` is being retrained in the background, or is waiting for a slot."""
        return name in self._threads

    def start_if_due(self, repository: AdvisorRepository) -> None:
        """Start a background thread for the advisor if it has enough new decisions and no thread yet."""
        with self._lock:
            if self._is_due(repository) and repository.name not in self._threads:
                thread = Thread(target=self._retrain_while_due, args=(repository,), daemon=True)
                self._threads[repository.name] = thread
                thread.start()

    def wait(self) -> None:
        """Block until the current background threads have finished."""
        for thread in list(self._threads.values()):
            thread.join()

    def close(self) -> None:
        """Cancel the background trainings, wait for their threads, and start no further ones."""
        self._token.request_stop()
        self.wait()

    def _is_due(self, repository: AdvisorRepository) -> bool:
        new_decision_count = repository.decision_count - repository.last_training_decision_count
        return 0 < repository.rules.retrain_after <= new_decision_count and not self._token.is_stop_requested

    def _retrain_while_due(self, repository: AdvisorRepository) -> None:
        """Retrain repeatedly, because further decisions may arrive during a training."""
        while True:
            with self._lock:
                if not self._is_due(repository):
                    del self._threads[repository.name]
                    return
            self._retrain_in_background(repository)

    def _retrain_in_background(self, repository: AdvisorRepository) -> None:
        """Train once. No caller can receive an exception, so a failure is recorded for the advisor's status."""
        decision_count = repository.decision_count
        try:
            with _acquire_cancellably(_background_slots, self._token), repository.training_lock:
                decision_count = repository.decision_count
                if self._is_due(repository):
                    _train_and_commit(repository, self._token, request_id=None, is_background=True)
        except Cancelled, NotFound:
            pass  # The scheduler was closed, or the advisor was deleted.
        except StratagemError as error:
            repository.record_training_failure(decision_count, str(error))
        except Exception:
            _logger.exception("Retraining failed")
            repository.record_training_failure(decision_count, "retraining failed")


def retrain_advisor(repository: AdvisorRepository, token: CancellationToken, request_id: str | None) -> Version:
    """Wait for any training in progress, and then train, commit and return a new version.

    Args:
        repository: The advisor.
        token: A stop request ends the wait or the training.
        request_id: An idempotency key. If it has been applied, the version of that request is returned.

    Raises:
        Cancelled: If a stop was requested.
        NotFound: If the advisor was deleted.
        TooFewDecisions: If there are too few decisions for training and a holdout.
    """
    with _acquire_cancellably(repository.training_lock, token):
        stored_response = repository.find_response(request_id)
        if stored_response:
            return Version.model_validate_json(stored_response)
        return _train_and_commit(repository, token, request_id, is_background=False)


def _train_and_commit(
    repository: AdvisorRepository, token: CancellationToken, request_id: str | None, is_background: bool
) -> Version:
    """Train a challenger on a snapshot of the advisor, and append it as the next version."""
    with repository.lock:
        if not repository.replay_log():
            raise make_not_found_error(repository.name)
        generation = repository.log_version.generation
        champion_version = repository.list_versions()[repository.serving_version]
        holdout_size = compute_holdout_size(
            repository.decision_count, champion_version.last, repository.last_training_decision_count
        )
        job = TrainingJob(
            holdout_size, repository.rules, repository.serving_scorer, repository.iterate_decision_batches()
        )
    challenger = train_in_subprocess(job, token, is_background)

    def build_transaction() -> Transaction:
        if repository.log_version.generation != generation:
            # The advisor was deleted during training, and another one may have its name.
            raise make_not_found_error(repository.name)
        has_same_champion = repository.serving_version == champion_version.number
        is_comparison_valid = has_same_champion and job.rules.has_same_features(repository.rules)
        version = challenger.version.model_copy(
            update={
                "number": len(repository.list_versions()),
                "promoted": challenger.version.promoted and is_comparison_valid,
            }
        )
        attachment = repository.store_attachment(challenger.scorer.model_dump_json())
        return Transaction([ModelTrained(attachment=attachment, version=version)], version.model_dump_json())

    return Version.model_validate_json(repository.commit_transaction(build_transaction, request_id))


@contextmanager
def _acquire_cancellably(lock: Lock | Semaphore, token: CancellationToken) -> Iterator[None]:
    """Hold `lock` for the duration of the block. Raise `Cancelled` if a stop is requested while waiting for it."""
    while not lock.acquire(timeout=_CANCELLATION_POLL_SECONDS):
        if token.is_stop_requested:
            raise Cancelled("the request was cancelled while it waited for another training; retry it")
    try:
        yield
    finally:
        lock.release()
