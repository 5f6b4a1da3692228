"""The in-process implementation of the `Advisors` protocol, over a log store."""

import uuid

from stratagem.agent.advisor.assignment import assign
from stratagem.agent.advisor.choice_set_parsing import parse_choice_sets, require_columns
from stratagem.agent.advisor.eligibility import build_choice_sets
from stratagem.agent.advisor.events import ModelRestored, RulesDeclared
from stratagem.agent.advisor.feedback import apply_feedback
from stratagem.agent.advisor.messages import Assignment, Feedback, Offers, Overview, Quotas, Ranking, Receipt, Version
from stratagem.agent.advisor.ranking import format_ranking_id, iterate_rankings
from stratagem.agent.advisor.repository import (
    EVENT_ATTACHMENT_PREFIX,
    MAX_QUOTED_CHARACTERS,
    AdvisorRepository,
    DecisionBatch,
    Transaction,
    make_not_found_error,
)
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.advisor.serialization import compute_choice_digests, deserialize_choice_sets, serialize_choice_sets
from stratagem.agent.advisor.training.feature_fitting import validate_feature_columns
from stratagem.agent.advisor.training.scheduler import RetrainingScheduler, retrain_advisor
from stratagem.agent.errors import AlreadyExists, InvalidInput, NotFound
from stratagem.agent.formats.tables.table import Table
from stratagem.agent.runtime.cancellation import CancelArgument, convert_to_token
from stratagem.agent.storage import MemoryStore, Store, validate_log_name

MAX_BATCH_VALUE_COUNT = 2_000_000  # Rows times columns in one stored or transmitted batch of decisions.

_MAX_RANKED_ROW_COUNT = 200_000  # Rows or person-job pairs in one call of `rank`.


class LocalAdvisors:
    """Named advisors in this process. `Advisors` documents the operations, and threads may share an instance.

    Training runs in a subprocess, so that ranking continues meanwhile. A method's `request_id` is an idempotency
    key: a request whose id has been applied changes nothing, and gets the same receipt or version again.
    """

    def __init__(self, store: Store | None = None) -> None:
        """Keep the advisors in `store`, or by default in memory."""
        self._collection = (store or MemoryStore()).get_collection("advisors")
        self._repositories: dict[str, AdvisorRepository] = {}
        self._scheduler = RetrainingScheduler()

    def create(
        self, name: str, rules: Rules | None = None, replace: bool = False, request_id: str | None = None
    ) -> Overview:
        """Create an advisor, or with `replace` change its rules, and return its status."""
        validate_log_name(name, ("advisor",))
        repository = self._repositories.setdefault(name, AdvisorRepository(self._collection, name))
        new_rules = rules or Rules()

        def build_transaction() -> Transaction:
            if repository.exists and repository.rules == new_rules:
                return Transaction([])
            if repository.exists and not replace:
                message = f"{name!r} already exists with other rules; choose another name, or set `replace`"
                raise AlreadyExists(message, ("advisor",))
            return Transaction([RulesDeclared(rules=new_rules)])

        repository.commit_transaction(build_transaction, request_id)
        return self.list_models(name)

    def rank(self, name: str, offers: Offers, request_id: str | None = None) -> list[Ranking]:
        """Return one ranking for each case, and store the case under the ranking's id."""
        repository = self.get_repository(name)
        row_count = len(offers.cases or ()) + len(offers.people or ()) * len(offers.jobs or ())
        if row_count > _MAX_RANKED_ROW_COUNT:
            message = f"must have at most {_MAX_RANKED_ROW_COUNT:,} rows or pairs, got {row_count:,}; split the request"
            raise InvalidInput(message, ("offers",))
        with repository.lock:
            scorer = repository.serving_scorer
            version = repository.serving_version
            rules = repository.rules
        id_prefix = request_id or uuid.uuid4().hex
        resolved_offers = build_choice_sets(offers, rules)
        rankings = list(iterate_rankings(scorer, resolved_offers, id_prefix, version))

        choice_sets = resolved_offers.choice_sets
        ranking_ids = [format_ranking_id(id_prefix, case_index) for case_index in range(len(choice_sets))]
        if offers.cases is not None and "person" not in offers.cases.to_dict():
            # Case ids may repeat between requests, so cross-validation must not take them for persons.
            choice_sets.persons[:] = ranking_ids
        records = map(serialize_choice_sets, choice_sets.iterate_cases())
        self._collection.put_attachments(name, dict(zip(ranking_ids, records, strict=True)))
        return rankings

    def assign(self, name: str, offers: Offers, quotas: Quotas | None = None) -> Assignment:
        """Return the optimal assignment under the serving model and the current rules."""
        repository = self.get_repository(name)
        return assign(repository.serving_scorer, offers, quotas, repository.rules)

    def submit_feedback(self, name: str, feedback: Feedback, request_id: str | None = None) -> Receipt:
        """Record what was chosen from a stored ranking."""
        repository = self.get_repository(name)
        ranking_id = feedback.ranking_id
        is_reserved_key = ranking_id.startswith(EVENT_ATTACHMENT_PREFIX)
        record = None if is_reserved_key else self._collection.get_attachment(name, ranking_id)
        if not record:
            message = f"{name!r} has no ranking {ranking_id[:MAX_QUOTED_CHARACTERS]!r}; use an id that `rank` returned"
            raise NotFound(message, ("ranking_id",))
        decision, unlisted_names = apply_feedback(deserialize_choice_sets(record), feedback, repository.rules)
        batch = DecisionBatch(decision, [ranking_id], compute_choice_digests(decision, unlisted_names))
        receipt = self.record_decisions(repository, [batch], feedback.correct, request_id)
        return receipt.model_copy(update={"unlisted": unlisted_names})

    def import_decisions(self, name: str, decisions: Table, request_id: str | None = None) -> Receipt:
        """Record past decisions in the order of their timestamps, keyed by the fingerprints of their cases."""
        repository = self.get_repository(name)
        choice_sets = parse_choice_sets(decisions, has_choices=True).sort_by_time()
        require_columns(choice_sets.columns, repository.rules.weights, ", and the advisor's rules make it a feature")
        validate_feature_columns(choice_sets, repository.rules.exclude)
        batches = [
            DecisionBatch(batch, batch.compute_fingerprints(), compute_choice_digests(batch))
            for batch in choice_sets.iterate_batches(MAX_BATCH_VALUE_COUNT // len(decisions.columns))
        ]
        return self.record_decisions(repository, batches, allows_corrections=True, request_id=request_id)

    def retrain(self, name: str, cancel: CancelArgument = None, request_id: str | None = None) -> Version:
        """Train and return a new version, after any training in progress. A stop request raises `Cancelled`."""
        return retrain_advisor(self.get_repository(name), convert_to_token(cancel), request_id)

    def list_models(self, name: str) -> Overview:
        """Return the status of the advisor, with every version and its metrics."""
        repository = self.get_repository(name)
        with repository.lock:
            versions = repository.list_versions()
            return Overview(
                name=name,
                decisions=repository.decision_count,
                serving=repository.serving_version,
                versions=versions,
                drift=versions[-1].drift,
                training=self._scheduler.is_scheduled(name) or repository.training_lock.locked(),
                problem=repository.training_error,
            )

    def restore_model(self, name: str, version: int, request_id: str | None = None) -> Overview:
        """Serve the given version until a better one is trained, and return the status."""
        repository = self.get_repository(name)

        def build_transaction() -> Transaction:
            if not repository.load_scorer(version).rules.has_same_features(repository.rules):
                message = f"version {version} uses other features than the current rules; restore its rules first"
                raise InvalidInput(message, ("version",))
            if version == repository.serving_version:
                return Transaction([])
            return Transaction([ModelRestored(version=version)])

        repository.commit_transaction(build_transaction, request_id)
        return self.list_models(name)

    def delete(self, name: str, request_id: str | None = None) -> None:
        """Delete the advisor with its rankings, decisions and models."""
        if not self._collection.delete(name, request_id):
            raise make_not_found_error(name)
        self._repositories.pop(name, None)

    @property
    def is_training(self) -> bool:
        """Whether any advisor is being retrained in the background."""
        return self._scheduler.is_busy

    def wait(self) -> None:
        """Block until the background retrainings in progress have finished."""
        self._scheduler.wait()

    def close(self) -> None:
        """Cancel the background retrainings. Another instance starts them again at the advisor's next decision."""
        self._scheduler.close()

    def get_repository(self, name: str) -> AdvisorRepository:
        """Return the up-to-date state of an advisor.

        Raises:
            NotFound: If the advisor does not exist.
        """
        repository = self._repositories.get(name) or AdvisorRepository(self._collection, name)
        if not repository.replay_log():
            raise make_not_found_error(name)
        return self._repositories.setdefault(name, repository)

    def record_decisions(
        self,
        repository: AdvisorRepository,
        batches: list[DecisionBatch],
        allows_corrections: bool,
        request_id: str | None = None,
    ) -> Receipt:
        """Call `repository.record_decisions`, and then start a background retraining if one is due."""
        receipt = repository.record_decisions(batches, allows_corrections, request_id)
        self._scheduler.start_if_due(repository)
        return receipt
