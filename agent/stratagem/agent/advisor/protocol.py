"""The interface of named advisors, which `LocalAdvisors` and the gRPC client both implement."""

from typing import Protocol

from stratagem.agent.advisor.messages import Assignment, Feedback, Offers, Overview, Quotas, Ranking, Receipt, Version
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.formats.tables.table import Table


class Advisors(Protocol):
    """A collection of advisors, addressed by name.

    Every method but `create` raises `NotFound` if there is no advisor `name`.
    """

    def create(self, name: str, rules: Rules | None = None, replace: bool = False) -> Overview:
        """Create an advisor and return its status. If it exists with the same rules, nothing changes.

        Args:
            name: From 1 to 200 printable characters.
            rules: The constraints and the training options. The default has no constraints.
            replace: Whether to replace the rules of an existing advisor.

        Raises:
            AlreadyExists: If the advisor has other rules and `replace` is false.
        """

    def rank(self, name: str, offers: Offers) -> list[Ranking]:
        """Return one ranking for each case, and store the case with its current feature values for feedback."""

    def assign(self, name: str, offers: Offers, quotas: Quotas | None = None) -> Assignment:
        """Return the assignment of candidates to cases with the maximum total. Nothing is stored."""

    def submit_feedback(self, name: str, feedback: Feedback) -> Receipt:
        """Record what was chosen from a ranking. The call is idempotent.

        Raises:
            NotFound: If the advisor has no ranking `feedback.ranking_id`.
            Contradiction: If a different choice is recorded and `feedback.correct` is false.
        """

    def import_decisions(self, name: str, decisions: Table) -> Receipt:
        """Record past decisions. A known case is skipped, or corrected if its choice differs.

        Args:
            name: The advisor.
            decisions: One row for each candidate, with `case`, `person`, `candidate`, `chosen` and the features.
        """

    def retrain(self, name: str) -> Version:
        """Train and return a new version. It is promoted if its log loss on the latest decisions is lower.

        Raises:
            TooFewDecisions: If the advisor has too few decisions for training and a holdout.
        """

    def list_models(self, name: str) -> Overview:
        """Return the status of the advisor, with every version and its metrics."""

    def restore_model(self, name: str, version: int) -> Overview:
        """Serve the given version until a better one is trained, and return the status.

        Raises:
            InvalidInput: If the version does not exist, or was trained on other features than the current rules define.
        """

    def delete(self, name: str) -> None:
        """Delete the advisor with its rankings, decisions and models."""
