"""The multilayer perceptron of Kelemen and Liang, with their grid search over hidden sizes and training fractions.

The network has one hidden layer of tanh units over the basic columns, and classifies each row independently. It is
trained by L-BFGS in *rounds* of a few iterations, with early stopping on the squared error of a validation split.
An information criterion on a test split selects the grid point.
"""

import warnings
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from stratagem.agent.advisor.features import EncodedChoiceSets
from stratagem.agent.advisor.messages import NetworkTrial
from stratagem.agent.advisor.models.training_data import FittedModel, TrainingData
from stratagem.agent.advisor.rules import SelectionCriterion
from stratagem.agent.formats.tables.table import FloatArrayField
from stratagem.agent.responses import ResponseModel
from stratagem.agent.runtime.arrays import Floats

_ITERATIONS_PER_ROUND = 10
_MAX_ROUND_COUNT = 30
_MAX_STALLED_ROUND_COUNT = 2
_WEIGHT_DECAY = 3.0
_EPSILON = 1e-12  # Keeps a divisor or the argument of a logarithm away from 0.


class MultilayerPerceptron(ResponseModel):
    """A network whose score is the log odds of its logistic output. The fields are keys of the model file.

    Attributes:
        kind: The discriminator.
        inner: [basic column, hidden unit] The input weights.
        bias: [hidden unit] The biases.
        outer: [hidden unit] The output weights.
        base: The score of the all-zero input.
    """

    kind: Literal["mlp"] = "mlp"
    inner: FloatArrayField
    bias: FloatArrayField
    outer: FloatArrayField
    base: float

    def compute_contributions(self, data: EncodedChoiceSets) -> Floats:
        """Return the contribution of each feature to the score, [row, feature].

        This is the rescale rule of DeepLIFT with an all-zero reference: the change of a unit's activation is divided
        among the columns in proportion to their terms in its input.
        """
        input_count = len(self.inner)
        inputs = data.design_matrix[:, :input_count]
        input_changes = inputs @ self.inner + _EPSILON
        secant_slopes = (np.tanh(input_changes + self.bias) - np.tanh(self.bias)) / input_changes
        column_terms = inputs * ((secant_slopes * self.outer) @ self.inner.T)
        contributions: Floats = column_terms @ data.encoding.layout.column_to_feature[:input_count]
        return contributions

    def compute_scores(self, data: EncodedChoiceSets) -> Floats:
        """Return the log odds that each row is chosen, [row]."""
        inputs = data.design_matrix[:, : len(self.inner)]
        activation_changes = np.tanh(inputs @ self.inner + self.bias) - np.tanh(self.bias)
        scores: Floats = activation_changes @ self.outer + self.base
        return scores


class _DataSplit(NamedTuple):
    """A partition of the tuning set by person."""

    train_set: EncodedChoiceSets
    validation_set: EncodedChoiceSets
    test_set: EncodedChoiceSets


class _Checkpoint(NamedTuple):
    """A network during training, with the settings that reproduce it."""

    network: MultilayerPerceptron
    validation_error: float
    hidden_size: int
    seed: int
    round_count: int


def fit_mlp(training_data: TrainingData) -> tuple[FittedModel[MultilayerPerceptron], list[NetworkTrial]]:
    """Run the grid search and retrain with the selected settings. Return the model and the metrics of the grid."""
    best, trials = _search_grid(training_data)

    def train_network(batches: Iterable[EncodedChoiceSets]) -> MultilayerPerceptron:
        *_, network = _iterate_rounds(batches, best.hidden_size, best.seed)
        return network

    _, out_of_fold_scores = training_data.cross_validate(
        lambda train_set, test_set: [train_network([train_set] * best.round_count).compute_scores(test_set)]
    )
    epoch_count = max(best.round_count // training_data.batch_count, 1)
    network = train_network(batch for _ in range(epoch_count) for batch in training_data.iterate_batches())
    return FittedModel(network, out_of_fold_scores), trials


def _search_grid(training_data: TrainingData) -> tuple[_Checkpoint, list[NetworkTrial]]:
    """Return the best restart of the selected grid point, and the metrics of every grid point."""
    options = training_data.rules.training
    seeds = range(options.seed, options.seed + options.restarts)
    row_count = training_data.tuning_set.row_count
    checkpoints = []
    trials = []
    for training_fraction, hidden_size in product(options.shares, options.hidden):
        split = _split_by_person(training_data, training_fraction)
        restarts = (_train_with_early_stopping(split, hidden_size, seed) for seed in seeds)
        checkpoint = min(restarts, key=lambda restart: restart.validation_error)
        checkpoints.append(checkpoint)
        trials.append(
            _evaluate_network(checkpoint.network, split.test_set, training_fraction, row_count, options.penalty)
        )
    best_index = int(np.argmin([_get_selection_loss(trial, options.select_by) for trial in trials]))
    trials[best_index] = trials[best_index].model_copy(update={"selected": True})
    return checkpoints[best_index], trials


def _split_by_person(training_data: TrainingData, training_fraction: float) -> _DataSplit:
    """Put `training_fraction` of the people in the training split, and halve the rest. The splits are nested."""
    persons, person_by_case = np.unique(training_data.tuning_person_indices, return_inverse=True)
    person_count = len(persons)
    positions = training_data.create_rng().permutation(person_count)[person_by_case]
    train_end = int(np.clip(training_fraction * person_count, 1, person_count - 2))
    validation_end = (train_end + person_count) // 2
    split_by_case = np.searchsorted([train_end, validation_end], positions, "right")
    case_indices_by_split = (np.flatnonzero(split_by_case == index) for index in range(len(_DataSplit._fields)))
    return _DataSplit(*map(training_data.tuning_set.select_cases, case_indices_by_split))


def _train_with_early_stopping(split: _DataSplit, hidden_size: int, seed: int) -> _Checkpoint:
    """Return the checkpoint with the lowest squared error on the validation split."""
    checkpoints = []
    networks = _iterate_rounds([split.train_set] * _MAX_ROUND_COUNT, hidden_size, seed)
    for round_count, network in enumerate(networks, 1):
        error = _compute_squared_error(network, split.validation_set)
        checkpoints.append(_Checkpoint(network, error, hidden_size, seed, round_count))
        best = min(checkpoints, key=lambda checkpoint: checkpoint.validation_error)
        if round_count - best.round_count >= _MAX_STALLED_ROUND_COUNT:
            break
    return best


def _iterate_rounds(
    batches: Iterable[EncodedChoiceSets], hidden_size: int, seed: int
) -> Iterator[MultilayerPerceptron]:
    """Train one network for one round on each batch in turn, and yield a copy after each round."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    classifier = MLPClassifier(
        hidden_layer_sizes=(hidden_size,),
        activation="tanh",
        solver="lbfgs",
        alpha=_WEIGHT_DECAY,
        max_iter=_ITERATIONS_PER_ROUND,
        warm_start=True,
        random_state=seed,
    )
    for batch in batches:
        # Append one all-zero example of each class, because a small batch may lack a class.
        inputs = np.pad(batch.design_matrix[:, : batch.encoding.layout.basic_count], ((0, 2), (0, 0)))
        labels = np.append(batch.chosen, [0, 1])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            classifier.fit(inputs, labels)
        input_weights, output_weights = classifier.coefs_
        hidden_biases, output_biases = classifier.intercepts_
        yield MultilayerPerceptron(
            inner=input_weights.copy(),
            bias=hidden_biases.copy(),
            outer=output_weights[:, 0].copy(),
            base=np.tanh(hidden_biases) @ output_weights[:, 0] + output_biases[0],
        )


def _compute_outputs(network: MultilayerPerceptron, data: EncodedChoiceSets) -> Floats:
    """Return the logistic function of the scores, [row], in a form that cannot overflow."""
    outputs: Floats = (1 + np.tanh(network.compute_scores(data) / 2)) / 2
    return outputs


def _compute_squared_error(network: MultilayerPerceptron, data: EncodedChoiceSets) -> float:
    return float(((_compute_outputs(network, data) - data.chosen) ** 2).sum())


def _evaluate_network(
    network: MultilayerPerceptron, test_set: EncodedChoiceSets, training_fraction: float, row_count: int, penalty: float
) -> NetworkTrial:
    """Return the selection criteria of `network`, with the complexity penalty `penalty` in J.

    The test splits of the grid differ in size, so each criterion scales their mean error to `row_count` rows.
    """
    outputs = _compute_outputs(network, test_set)
    hidden_size = network.outer.size
    parameter_count = network.inner.size + 2 * hidden_size + 1
    mse = max(_compute_squared_error(network, test_set) / len(outputs), _EPSILON)
    has_variance = outputs.std() * test_set.chosen.std() > 0
    return NetworkTrial(
        hidden=hidden_size,
        share=training_fraction,
        mse=mse,
        r=np.corrcoef(outputs, test_set.chosen)[0, 1] if has_variance else 0,
        j=row_count * mse + penalty * parameter_count / row_count,
        aic=row_count * np.log(mse) + 2 * parameter_count,
        mdl=(row_count * np.log(mse) + parameter_count * np.log(row_count)) / 2,
    )


def _get_selection_loss(trial: NetworkTrial, criterion: SelectionCriterion) -> float:
    """Return the value of `criterion`, signed so that lower is better."""
    return {"mse": trial.mse, "r": -trial.r, "j": trial.j, "aic": trial.aic, "mdl": trial.mdl}[criterion]
