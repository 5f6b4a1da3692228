"""`RemoteAdvisors`: the `Advisors` protocol over gRPC."""

from typing import override

from stratagem.agent import InvalidInput
from stratagem.agent.advisor import (
    Advisors,
    Assignment,
    Feedback,
    Offers,
    Overview,
    Quotas,
    Ranking,
    Receipt,
    Rules,
    Table,
    Version,
)
from stratagem.agent.advisor.choice_set_parsing import parse_choice_sets
from stratagem.agent.advisor.local_advisors import MAX_BATCH_VALUE_COUNT
from stratagem.services.client.connection import Connection

_MAX_INT32 = 2**31 - 1


class RemoteAdvisors(Advisors):
    """The advisors of a server, as `Client.advisors` provides them."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @override
    def create(self, name: str, rules: Rules | None = None, replace: bool = False) -> Overview:
        response = self._connection.call_unary("CreateAdvisor", advisor=name, rules=rules, replace=replace)
        return Overview.model_validate(response["overview"])

    @override
    def rank(self, name: str, offers: Offers) -> list[Ranking]:
        response = self._connection.call_unary("Rank", advisor=name, offers=offers)
        return [Ranking.model_validate(ranking) for ranking in response["rankings"]]

    @override
    def assign(self, name: str, offers: Offers, quotas: Quotas | None = None) -> Assignment:
        response = self._connection.call_unary("Assign", advisor=name, offers=offers, quotas=quotas)
        return Assignment.model_validate(response["assignment"])

    @override
    def submit_feedback(self, name: str, feedback: Feedback) -> Receipt:
        response = self._connection.call_unary("SubmitFeedback", advisor=name, feedback=feedback)
        return Receipt.model_validate(response["receipt"])

    @override
    def import_decisions(self, name: str, decisions: Table) -> Receipt:
        """Import a table of decisions, in several requests if it is too large for one.

        The import is therefore not atomic. After a failure, repeat it: decisions that already exist are skipped.
        """
        choice_sets = parse_choice_sets(decisions, has_choices=True).sort_by_time()
        receipts = []
        for batch in choice_sets.iterate_batches(MAX_BATCH_VALUE_COUNT // len(decisions.columns)):
            response = self._connection.call_unary("ImportDecisions", advisor=name, decisions=batch.to_table())
            receipts.append(Receipt.model_validate(response["receipt"]))
        return Receipt(
            added=sum(receipt.added for receipt in receipts),
            corrected=sum(receipt.corrected for receipt in receipts),
            repeated=sum(receipt.repeated for receipt in receipts),
            decisions=receipts[-1].decisions,
            unlisted=receipts[-1].unlisted,
        )

    @override
    def retrain(self, name: str) -> Version:
        return Version.model_validate(self._connection.call_unary("Retrain", advisor=name)["version"])

    @override
    def list_models(self, name: str) -> Overview:
        return Overview.model_validate(self._connection.call_unary("ListModels", advisor=name)["overview"])

    @override
    def restore_model(self, name: str, version: int) -> Overview:
        if not 0 <= version <= _MAX_INT32:  # Protobuf could not encode it.
            raise InvalidInput(f"must be one of the advisor's listed versions, got {version}", ("version",))
        response = self._connection.call_unary("RestoreModel", advisor=name, version=version)
        return Overview.model_validate(response["overview"])

    @override
    def delete(self, name: str) -> None:
        self._connection.call_unary("DeleteAdvisor", advisor=name)
