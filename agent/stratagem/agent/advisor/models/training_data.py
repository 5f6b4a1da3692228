"""The training set of every model kind: random batches that fit in memory, and grouped k-fold cross-validation.

The first batch is the *tuning set*, on which hyperparameters are selected and probabilities are calibrated. The final
model is then fitted on all batches. Most data sets form a single batch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np

from stratagem.agent.advisor.features import EncodedChoiceSets
from stratagem.agent.advisor.models.softmax_loss import ChoiceMode, SoftmaxLoss, infer_choice_mode
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.runtime.arrays import Floats, Ints

MAX_BATCH_ROW_COUNT = 60_000

_MAX_BATCH_ENTRY_COUNT = 10_000_000  # Rows times columns of a design matrix.
_FOLD_COUNT = 5
_LARGE_TUNING_SET_ROW_COUNT = 20_000  # Above this size, one fold fewer is accurate enough.

# Fits a model to its first argument, and returns the scores of its second, [row], for each hyperparameter setting.
FoldScorer = Callable[[EncodedChoiceSets, EncodedChoiceSets], Sequence[Floats]]


class Fold(NamedTuple):
    """The indices of the tuning set's cases for training and for testing. No person is in both."""

    train_cases: Ints
    test_cases: Ints


class CrossValidationResult(NamedTuple):
    """The hyperparameter setting with the lowest softmax loss.

    Attributes:
        best_index: The index of that setting.
        out_of_fold_scores: [row of the tuning set] Its scores.
    """

    best_index: int
    out_of_fold_scores: Floats


@dataclass(frozen=True)
class FittedModel[Model]:
    """The result of fitting one kind of model.

    Attributes:
        model: The model, fitted on all batches.
        out_of_fold_scores: [row of the tuning set] Its cross-validated scores.
    """

    model: Model
    out_of_fold_scores: Floats


@dataclass(frozen=True)
class TrainingData:
    """Encoded decisions with their training options.

    Attributes:
        decisions: All decisions.
        person_indices: [case] The index of each decision's person.
        rules: The rules, with the training options.
    """

    decisions: EncodedChoiceSets
    person_indices: Ints
    rules: Rules

    @cached_property
    def choice_mode(self) -> ChoiceMode:
        """The choice mode of all decisions."""
        return infer_choice_mode(self.decisions)

    @cached_property
    def batch_count(self) -> int:
        """The number of batches. Each has at least one case for each fold."""
        row_count = self.decisions.row_count
        entry_count = row_count * len(self.decisions.encoding.layout.column_features)
        required_count = ceil(max(row_count / MAX_BATCH_ROW_COUNT, entry_count / _MAX_BATCH_ENTRY_COUNT))
        return min(required_count, len(self.decisions) // _FOLD_COUNT)

    @cached_property
    def tuning_set(self) -> EncodedChoiceSets:
        """The first batch."""
        tuning_set = self.decisions.select_cases(self._batch_case_indices[0])
        tuning_set.cache_design_matrix()  # Once, for all folds.
        return tuning_set

    @cached_property
    def tuning_person_indices(self) -> Ints:
        """[case of the tuning set] The index of the person."""
        return self.person_indices[self._batch_case_indices[0]]

    @cached_property
    def folds(self) -> list[Fold]:
        """The cross-validation folds of the tuning set, grouped by person."""
        from sklearn.model_selection import GroupKFold

        fold_count = _FOLD_COUNT
        if self.tuning_set.row_count > _LARGE_TUNING_SET_ROW_COUNT:
            fold_count -= 1
        persons = self.tuning_person_indices
        fold_count = min(fold_count, len(np.unique(persons)))
        splitter = GroupKFold(fold_count, shuffle=True, random_state=self.rules.training.seed)
        return [Fold(train_cases, test_cases) for train_cases, test_cases in splitter.split(persons, groups=persons)]

    def create_rng(self) -> np.random.Generator:
        """Return a new random generator with the training seed."""
        return np.random.default_rng(self.rules.training.seed)

    def iterate_batches(self) -> Iterator[EncodedChoiceSets]:
        """Yield a random partition of the decisions, starting with the tuning set. It is the same at every call."""
        yield self.tuning_set
        yield from map(self.decisions.select_cases, self._batch_case_indices[1:])

    def cross_validate(self, score_fold: FoldScorer) -> CrossValidationResult:
        """Call `score_fold` on every fold, and select the setting whose out-of-fold scores have the lowest loss."""
        tuning_set = self.tuning_set
        scores_by_fold = [
            score_fold(tuning_set.select_cases(fold.train_cases), tuning_set.select_cases(fold.test_cases))
            for fold in self.folds
        ]
        row_order = np.concatenate([tuning_set.list_rows(fold.test_cases) for fold in self.folds]).argsort()
        scores_by_setting = [np.concatenate(scores)[row_order] for scores in zip(*scores_by_fold, strict=True)]
        loss = SoftmaxLoss(tuning_set, self.choice_mode)
        best_index = int(np.argmin([loss.evaluate(scores).value for scores in scores_by_setting]))
        return CrossValidationResult(best_index, scores_by_setting[best_index])

    @cached_property
    def _batch_case_indices(self) -> list[Ints]:
        permutation = self.create_rng().permutation(len(self.decisions))
        return [np.sort(case_indices) for case_indices in np.array_split(permutation, self.batch_count)]
