"""The served model: a calibrated weighted ensemble, whose JSON form is the model file.

Every member gives a score as an intercept plus one additive contribution for each feature, so the ensemble does too.
Scoring needs neither scikit-learn nor XGBoost, and the file holds no pickle.
"""

from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field, ValidationError
from pydantic_core import from_json

from stratagem.agent.advisor import metrics
from stratagem.agent.advisor.calibration import Calibrator, ChoiceProbabilities
from stratagem.agent.advisor.choice_sets import ChoiceSets
from stratagem.agent.advisor.features import EncodedChoiceSets, Feature, FeatureEncoding
from stratagem.agent.advisor.messages import Measures, Summary
from stratagem.agent.advisor.models.binary_logistic import BinaryLogistic
from stratagem.agent.advisor.models.conditional_logit import ConditionalLogit
from stratagem.agent.advisor.models.mlp import MultilayerPerceptron
from stratagem.agent.advisor.models.tree_ensemble import TreeEnsemble
from stratagem.agent.advisor.rules import Rules, parse_rules
from stratagem.agent.errors import InvalidInput
from stratagem.agent.formats.input_files import read_file_bytes
from stratagem.agent.responses import ResponseModel
from stratagem.agent.runtime.arrays import Floats

MODEL_FORMAT_VERSION = 1
SCORING_BATCH_ROW_COUNT = 20_000  # Callers score large inputs in batches of this size, to bound the memory.

_FILE_HEADER_BYTES = 100  # A model file has its key "format" within this prefix.

# A score that is higher by 0.5 has e^3 = 20 times the odds, and a score of 0.25 ties with "none of these".
_DECLARED_CALIBRATOR = Calibrator(sharpness=6, none=[-1, 0, 1.5])

EnsembleMember = Annotated[
    BinaryLogistic | ConditionalLogit | TreeEnsemble | MultilayerPerceptron, Field(discriminator="kind")
]


class Prediction(NamedTuple):
    """The output of a `Scorer` for some cases.

    Attributes:
        contributions: [row, feature] The additive contribution of each feature to the score.
        scores: [row] The intercept plus the contributions.
        probabilities: The calibrated probabilities.
    """

    contributions: Floats
    scores: Floats
    probabilities: ChoiceProbabilities


class Scorer(ResponseModel):
    """A model that scores candidates. `model_dump_json()` gives the model file, whose keys are these fields.

    Attributes:
        format: The version of the file format.
        summary: The training summary.
        rules: The rules under which it was trained.
        encoding: The features that it reads.
        members: The models of the ensemble.
        weights: [member] The weight of each member's score.
        link: The calibrator, which converts scores to probabilities.
    """

    format: int = MODEL_FORMAT_VERSION
    summary: Summary
    rules: Rules
    encoding: FeatureEncoding
    members: list[EnsembleMember]
    weights: list[float]
    link: Calibrator

    @cached_property
    def intercept(self) -> float:
        """The part of every score that no feature accounts for."""
        return sum(weight * member.base for weight, member in zip(self.weights, self.members, strict=True))

    def predict(self, choice_sets: ChoiceSets, is_lenient: bool = False) -> Prediction:
        """Score the candidates of `choice_sets`.

        Args:
            choice_sets: The cases, with the columns that the model uses.
            is_lenient: Whether a missing column and an unparsable number are missing values, and not errors.
        """
        return self.predict_encoded(self.encoding.encode_choice_sets(choice_sets, is_lenient))

    def predict_encoded(self, data: EncodedChoiceSets) -> Prediction:
        """Score cases that have been encoded by this model's `encoding`."""
        contributions = np.zeros(data.values.shape)
        for weight, member in zip(self.weights, self.members, strict=True):
            contributions += weight * member.compute_contributions(data)
        scores = contributions.sum(axis=1) + self.intercept
        return Prediction(contributions, scores, self.link.compute_probabilities(scores, data))

    def compute_metrics(self, decisions: ChoiceSets) -> Measures:
        """Return the log loss and the accuracy on `decisions`. A missing column is treated as missing values."""
        data = self.encoding.encode_choice_sets(decisions, is_lenient=True)
        probabilities = self.predict_encoded(data).probabilities
        return metrics.compute_metrics(self.summary.model, probabilities, data, self.summary.threshold)

    @classmethod
    def parse_text(cls, text: str | bytes, source: str = "model") -> Self:
        """Parse and validate a model file.

        Args:
            text: The JSON content.
            source: The name of the file in error messages.

        Raises:
            InvalidInput: If the text is not a valid model, or has a newer format.
        """
        try:
            data = from_json(text)
            if data["format"] > MODEL_FORMAT_VERSION:
                message = f"has format {data['format']}, which is newer than {MODEL_FORMAT_VERSION}; upgrade Stratagem"
                raise InvalidInput(message, source=source)
            scorer = cls.model_validate(data)
            # A trial prediction checks that the array shapes agree, and loads the kernel before the first request.
            blank_case = ChoiceSets(
                ids=[""], persons=[""], offsets=np.arange(2), candidates=[""], columns={}, chosen=np.zeros(1)
            )
            if np.isfinite(scorer.predict(blank_case, is_lenient=True).probabilities.chosen).all():
                return scorer
        except ValidationError, ValueError, LookupError, TypeError:
            pass
        raise InvalidInput("is corrupt or not a model file; create one with `stratagem advisor train`", source=source)


def build_declared_scorer(rules: Rules) -> Scorer:
    """Return the untrained model, whose score is the weighted mean of the soft constraints.

    A soft constraint with a missing value contributes 0.
    """
    weights = rules.weights
    return Scorer(
        summary=Summary(model="declared", weights=weights),
        rules=rules,
        encoding=FeatureEncoding(features=[Feature(name=name) for name in weights]),
        members=[BinaryLogistic(weights=np.array(list(weights.values())))],
        weights=[1],
        link=_DECLARED_CALIBRATOR if any(weights.values()) else Calibrator(),
    )


def load_scorer(path: str | Path) -> Scorer:
    """Load a model file, or build the untrained model of a rules file.

    Raises:
        InvalidInput: If the file cannot be read, or is neither a valid model nor valid rules.
    """
    content = read_file_bytes(Path(path))
    if b'"format"' in content[:_FILE_HEADER_BYTES] or b'"members"' in content:
        return Scorer.parse_text(content, str(path))
    return build_declared_scorer(parse_rules(content, str(path)))
