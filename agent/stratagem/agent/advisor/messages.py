"""The request and response types of the advisor. Class and field names are those of `advisor.proto`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from stratagem.agent.formats.tables.table import Table
from stratagem.agent.responses import ResponseModel
from stratagem.agent.validation import Name, Names, ValidatedModel

MAX_CAPACITY = 10**9  # Cases for one candidate.

Capacity = Annotated[int, Field(ge=0, le=MAX_CAPACITY)]
CaseSubject = Literal["person", "job"]


class Offers(ValidatedModel):
    """The choice sets to rank: either explicit cases, or people and jobs that the advisor's rules pair.

    Attributes:
        cases: One row for each candidate, with `case`, `person`, `candidate` and the features. A single case needs
            only the last two.
        people: One row for each person, named in the column `person`.
        jobs: One row for each job, named in the column `job`.
        for_each: `person` ranks the jobs for each person, and `job` ranks the people for each job.
    """

    cases: Table | None = None
    people: Table | None = None
    jobs: Table | None = None
    for_each: CaseSubject = "person"

    @model_validator(mode="after")
    def _validate_tables(self) -> Self:
        """Require exactly one of the two forms."""
        needs_pairs = self.cases is None
        if (self.people is not None) != needs_pairs or (self.jobs is not None) != needs_pairs:
            raise ValueError("give either `cases`, or both `people` and `jobs`")
        return self


class Quotas(ValidatedModel):
    """The capacities and the objective of an assignment.

    Attributes:
        capacity: The maximum number of cases for each candidate. It overrides a column `capacity`.
        default_capacity: The capacity of all other candidates.
        by: The quantity whose sum is maximized.
    """

    capacity: dict[Name, Capacity] = {}
    default_capacity: Capacity = 1
    by: Literal["probability", "score"] = "probability"


class Feedback(ValidatedModel):
    """What the detailer chose from a ranking.

    Attributes:
        ranking_id: The `id` of the ranking.
        chosen: The chosen candidates. Empty for "none of these".
        unlisted: The features of a chosen candidate that was not ranked. Hard constraints do not apply to it.
        detailer: Who chose. It is stored, and is not a feature.
        correct: Whether to replace earlier feedback on this ranking.
    """

    ranking_id: Name
    chosen: Names = []
    unlisted: Offers | None = None
    detailer: Name | None = None
    correct: bool = False


class Ranking(ResponseModel):
    """The candidates of one case, in order of decreasing score.

    Attributes:
        id: Identifies the ranking in feedback. Empty if it is not stored, or if no candidate is eligible.
        case: The id of the case, or the name of its person or job.
        version: The model version. 0 is the declared weights, whose probabilities are not calibrated.
        candidates: The names of the candidates.
        probabilities: The probability that each candidate is chosen.
        scores: The score of each candidate: `base` plus its contributions.
        contributions: The additive contributions to the scores, by feature.
        base: The intercept of the scores.
        none: The probability that no candidate is chosen.
        pick: The best candidate if its probability reaches the decision threshold, else None.
        excluded: The violated hard constraints of each ineligible candidate.
    """

    id: str = ""
    case: str
    version: int = 0
    candidates: list[str] = []
    probabilities: list[float] = []
    scores: list[float] = []
    contributions: dict[str, list[float]] = {}
    base: float = 0
    none: float = 1
    pick: str | None = None
    excluded: dict[str, str] = {}


class Placement(ResponseModel):
    """One case with its assigned candidate, and the probability and score that a ranking would give the pair."""

    case: str
    candidate: str
    probability: float
    score: float


class Assignment(ResponseModel):
    """An optimal assignment of candidates to cases.

    Attributes:
        placements: The assigned pairs, in the order of the cases.
        unassigned: The cases without a candidate.
        total: The sum of the probabilities or of the scores, as `Quotas.by` selects.
    """

    placements: list[Placement] = []
    unassigned: list[str] = []
    total: float


class Receipt(ResponseModel):
    """The result of recording decisions.

    Attributes:
        added: The number of new decisions.
        corrected: The number of decisions that replaced a different choice.
        repeated: The number of duplicates.
        decisions: The number of decisions that the advisor now has.
        unlisted: Chosen candidates that were not ranked and came without features. They count as "none of these".
    """

    added: int
    corrected: int
    repeated: int
    decisions: int
    unlisted: list[str] = []


class Measures(ResponseModel):
    """The metrics of a model on held-out decisions.

    Attributes:
        model: The kind of model, or `guess` for the baseline without features.
        log_loss: The mean log loss per case, in nats.
        top1: The top-1 accuracy, over the cases that have a choice.
        correct: The accuracy over rows, each classified as chosen or not.
    """

    model: str
    log_loss: float
    top1: float
    correct: float


class NetworkTrial(ResponseModel):
    """One grid point of the `mlp` search, with the metrics of its best restart on the test split.

    Attributes:
        hidden: The size of the hidden layer.
        share: The fraction of the people that was used for training.
        mse: The mean squared error.
        r: The correlation of output and choice.
        j: The penalized squared error.
        aic: The Akaike information criterion.
        mdl: The minimum description length criterion.
        selected: Whether this grid point was selected.
    """

    hidden: int
    share: float
    mse: float
    r: float
    j: float
    aic: float
    mdl: float
    selected: bool = False


class Curves(ResponseModel):
    """The ROC and calibration curves of the out-of-fold probabilities.

    Attributes:
        false_rate: The false positive rate at each point of the ROC curve.
        true_rate: The true positive rate at each point.
        area: The area under the ROC curve.
        predicted: The mean probability in each of ten equal-width bins that has at least five candidates.
        observed: The fraction of chosen candidates in each of those bins.
    """

    false_rate: list[float] = []
    true_rate: list[float] = []
    area: float
    predicted: list[float] = []
    observed: list[float] = []


class Summary(ResponseModel):
    """The training summary of a model.

    Attributes:
        model: The kind of model, or `declared`.
        decisions: The number of training decisions.
        people: The number of distinct people in them.
        trials: The metrics of each kind of model that was tried, by cross-validation grouped by person.
        networks: The grid search of `mlp`.
        weights: The feature weights of `declared` and `logistic`. They are not negative, and sum to 1.
        importance: Each feature's fraction of the within-case variation of the contributions.
        threshold: The decision threshold: the minimum probability of `Ranking.pick`.
        ignored: Columns that were excluded, or that carry no information.
        curves: The ROC and calibration curves. None before any training.
    """

    model: str
    decisions: int = 0
    people: int = 0
    trials: list[Measures] = []
    networks: list[NetworkTrial] = []
    weights: dict[str, float] = {}
    importance: dict[str, float] = {}
    threshold: float = 0
    ignored: list[str] = []
    curves: Curves | None = None


class Drift(ResponseModel):
    """A change point in the detailer's preferences (concept drift).

    Attributes:
        after: The number of decisions before the latest change point.
        p: The p-value of the permutation test.
        shifts: The z-scores of the weights that changed most, by feature. Positive means that a higher value is now
            preferred.
    """

    after: int
    p: float
    shifts: dict[str, float] = {}


class Version(ResponseModel):
    """One version of an advisor's model.

    Attributes:
        number: The version number. 0 is the declared weights.
        summary: The training summary.
        first: The 1-based position of the first training decision.
        last: The 1-based position of the last training decision.
        tested_on: The number of holdout decisions, which follow the training decisions.
        recent: The metrics of this version on the holdout.
        rival: The metrics on the holdout of the champion, the version that was serving.
        promoted: Whether this version replaced the champion.
        drift: The drift that was detected when it was trained.
    """

    number: int
    summary: Summary
    first: int = 0
    last: int = 0
    tested_on: int = 0
    recent: Measures | None = None
    rival: Measures | None = None
    promoted: bool = False
    drift: Drift | None = None


class Overview(ResponseModel):
    """The status of an advisor.

    Attributes:
        name: The name of the advisor.
        decisions: The number of recorded decisions.
        serving: The number of the version that is serving.
        versions: All versions, from 0.
        drift: The drift that the last training detected.
        training: Whether this process is training a version.
        problem: The error message of the last background training, if it failed.
    """

    name: str
    decisions: int
    serving: int
    versions: list[Version] = []
    drift: Drift | None = None
    training: bool = False
    problem: str = ""
