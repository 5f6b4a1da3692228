"""A conditional logit model (McFadden, 1974) with linear splines and alternative-specific coefficients.

The *basis* is the design matrix followed by hinge functions of each numeric feature. Each *frequent candidate* (one
that has many rows) forms a *group* with its own coefficients, which a ridge penalty shrinks towards the shared ones.
All other candidates form the last group. The penalty is selected by cross-validation, and L-BFGS minimizes the loss.
"""

from typing import Literal

import numpy as np

from stratagem.agent.advisor.features import DesignMatrix, EncodedChoiceSets
from stratagem.agent.advisor.models.softmax_loss import ChoiceMode, SoftmaxLoss
from stratagem.agent.advisor.models.training_data import FittedModel, TrainingData
from stratagem.agent.formats.tables.table import FloatArrayField
from stratagem.agent.responses import ResponseModel
from stratagem.agent.runtime.arrays import Floats, Ints

# As z-scores. Each hinge opens away from 0. Model files depend on these values.
_SPLINE_KNOTS = np.array([-1, -0.4, 0.3, 1.2], np.float32)

_MAX_FREQUENT_CANDIDATE_COUNT = 12
_FREQUENT_CANDIDATE_ROW_FRACTION = 0.03

_RIDGE_PENALTIES = (1000.0, 150.0, 25.0, 4.0)  # The regularization path, for all but the following coefficients.
_LINEAR_TERM_PENALTY = 0.5  # For the shared coefficients of the numeric features.
_CANDIDATE_CONSTANT_PENALTY_DIVISOR = 10  # The candidates' constants have a weaker penalty than the path's,
_MAX_CANDIDATE_CONSTANT_PENALTY = 4  # with this limit.
_INTERCEPT_PENALTY = 1e-3

_LBFGS_OPTIONS = {"maxiter": 200, "ftol": 1.5e-5, "gtol": 1e-2}


class ConditionalLogit(ResponseModel):
    """A utility that is linear in the basis, with coefficients for each group. The fields are keys of the model file.

    Attributes:
        kind: The discriminator.
        weights: [group, basis column] The coefficients.
        base: The intercept of the score.
    """

    kind: Literal["logit"] = "logit"
    weights: FloatArrayField
    base: float = 0

    def compute_contributions(self, data: EncodedChoiceSets) -> Floats:
        """Return the contribution of each feature to the score, [row, feature]."""
        layout = data.encoding.layout
        groups = _assign_groups(data, frequent_count=len(self.weights) - 1)
        terms = _expand_basis(data) * self.weights[groups]
        design_column_count = len(layout.column_features)
        hinge_terms = terms[:, design_column_count:].reshape(len(terms), len(_SPLINE_KNOTS), -1)
        terms[:, : layout.numeric_count] += hinge_terms.sum(axis=1)
        contributions: Floats = terms[:, :design_column_count] @ layout.column_to_feature
        return contributions


def fit_conditional_logit(training_data: TrainingData) -> FittedModel[ConditionalLogit]:
    """Select the ridge penalty by cross-validation, and fit the model as the mean of the fits on all batches."""
    choice_mode = training_data.choice_mode
    frequent_count = _count_frequent_candidates(training_data.tuning_set)

    def score_fold(train_set: EncodedChoiceSets, test_set: EncodedChoiceSets) -> list[Floats]:
        solver = _RidgeSolver(train_set, choice_mode, frequent_count)
        models = [solver.fit_model(penalty) for penalty in _RIDGE_PENALTIES]
        basis = _expand_basis(test_set)
        groups = _assign_groups(test_set, frequent_count)
        return [np.einsum("rc,rc->r", basis, model.weights[groups]) + model.base for model in models]

    best_index, out_of_fold_scores = training_data.cross_validate(score_fold)
    # To first order, the mean of the fits on random batches equals one fit on all data. Averaging reduces the
    # variance, so each fit needs a weaker penalty.
    batch_penalty = _RIDGE_PENALTIES[best_index] / training_data.batch_count**0.5
    batch_models = [
        _RidgeSolver(batch, choice_mode, frequent_count).fit_model(batch_penalty)
        for batch in training_data.iterate_batches()
    ]
    mean_model = ConditionalLogit(
        weights=np.mean([model.weights for model in batch_models], axis=0),
        base=np.mean([model.base for model in batch_models]),
    )
    return FittedModel(mean_model, out_of_fold_scores)


def _expand_basis(data: EncodedChoiceSets) -> DesignMatrix:
    """Return the design matrix followed by the hinge functions, knot by knot, as [row, basis column]."""
    z_scores = data.design_matrix[:, : data.encoding.layout.numeric_count]
    distances = z_scores[:, None] - _SPLINE_KNOTS[:, None]  # [row, knot, numeric column]
    hinges = np.maximum(distances * np.sign(_SPLINE_KNOTS)[:, None], 0)
    return np.concatenate((data.design_matrix, hinges.reshape(len(z_scores), -1)), axis=1)


def _assign_groups(data: EncodedChoiceSets, frequent_count: int) -> Ints:
    """Return the group of each row. Level codes are in order of frequency, so a frequent candidate's is its code."""
    candidate_feature = data.encoding.layout.candidate_feature
    if candidate_feature is None:
        return np.zeros(data.row_count, np.int64)
    return np.fmin(data.values[:, candidate_feature], frequent_count).astype(np.int64)


def _count_frequent_candidates(data: EncodedChoiceSets) -> int:
    """Return how many candidates get a group of their own."""
    if data.encoding.layout.candidate_feature is None:
        return 0
    row_counts = np.bincount(_assign_groups(data, _MAX_FREQUENT_CANDIDATE_COUNT))[:_MAX_FREQUENT_CANDIDATE_COUNT]
    return int((row_counts / data.row_count > _FREQUENT_CANDIDATE_ROW_FRACTION).sum())


class _RidgeSolver:
    """Minimizes the penalized softmax loss on one data set. Each fit is warm-started from the previous one.

    The parameter vector is a flattened [group, basis column] matrix followed by the intercept. The last row of the
    matrix has the shared coefficients, and each other row has the deviations of one frequent candidate from them.
    """

    def __init__(self, data: EncodedChoiceSets, choice_mode: ChoiceMode, frequent_count: int) -> None:
        self._loss = SoftmaxLoss(data, choice_mode)
        self._layout = data.encoding.layout
        self._row_count = data.row_count
        basis = _expand_basis(data)
        groups = _assign_groups(data, frequent_count)
        self._matrix_shape = (frequent_count + 1, basis.shape[1])
        self._rows_by_group = [np.flatnonzero(groups == group) for group in range(frequent_count + 1)]
        self._basis_by_group = [basis[rows] for rows in self._rows_by_group]

        row_hessian = self._loss.evaluate(np.zeros(data.row_count)).hessian.astype(np.float32)
        hessian_by_group = [
            row_hessian[rows] @ block**2 for rows, block in zip(self._rows_by_group, self._basis_by_group, strict=True)
        ]
        self._initial_hessian = _pack_derivatives(np.array(hessian_by_group), row_hessian.sum())
        self._parameters = np.zeros(len(self._initial_hessian))

    def fit_model(self, ridge_penalty: float) -> ConditionalLogit:
        """Return the model that minimizes the loss with the given penalty."""
        from scipy.optimize import minimize

        penalties = self._build_penalties(ridge_penalty)
        # Jacobi preconditioning, with the diagonal of the Hessian at 0.
        scales = (self._initial_hessian + penalties) ** -0.5

        def compute_objective(scaled_parameters: Floats) -> tuple[float, Floats]:
            parameters = scaled_parameters * scales
            loss, gradient = self._compute_loss(parameters)
            return loss + (penalties * parameters**2).sum() / 2, (gradient + penalties * parameters) * scales

        start = self._parameters / scales
        result = minimize(compute_objective, start, jac=True, method="L-BFGS-B", options=_LBFGS_OPTIONS)
        self._parameters = result.x * scales
        weights, intercept = self._unpack_parameters(self._parameters)
        return ConditionalLogit(weights=weights, base=intercept)

    def _build_penalties(self, ridge_penalty: float) -> Floats:
        """Return the L2 penalty of each parameter."""
        penalties = np.full(self._matrix_shape, ridge_penalty)
        shared_penalties = penalties[-1]
        shared_penalties[: self._layout.numeric_count] = _LINEAR_TERM_PENALTY
        candidate_columns = np.flatnonzero(self._layout.column_features == self._layout.candidate_feature)
        shared_penalties[candidate_columns] = min(
            ridge_penalty / _CANDIDATE_CONSTANT_PENALTY_DIVISOR, _MAX_CANDIDATE_CONSTANT_PENALTY
        )
        return np.append(penalties, _INTERCEPT_PENALTY)

    def _compute_loss(self, parameters: Floats) -> tuple[float, Floats]:
        """Return the unpenalized loss and its gradient. The matrix products are in single precision, for speed."""
        weights, intercept = self._unpack_parameters(parameters)
        utilities = np.empty(self._row_count)
        for rows, block, group_weights in zip(
            self._rows_by_group, self._basis_by_group, weights.astype(np.float32), strict=True
        ):
            utilities[rows] = block @ group_weights
        loss = self._loss.evaluate(utilities + intercept)
        gradient_by_group = [
            loss.gradient[rows].astype(np.float32) @ block
            for rows, block in zip(self._rows_by_group, self._basis_by_group, strict=True)
        ]
        return loss.value, _pack_derivatives(np.array(gradient_by_group), loss.gradient.sum())

    def _unpack_parameters(self, parameters: Floats) -> tuple[Floats, float]:
        """Return the total coefficients of each group, [group, basis column], and the intercept."""
        weights = parameters[:-1].reshape(self._matrix_shape).copy()
        weights[:-1] += weights[-1]
        return weights, parameters[-1]


def _pack_derivatives(derivatives_by_group: DesignMatrix, intercept_derivative: np.floating) -> Floats:
    """Convert derivatives for the groups' total coefficients to a vector in the order of the solver's parameters."""
    shared_derivatives = derivatives_by_group.sum(axis=0)
    return np.append(np.vstack((derivatives_by_group[:-1], shared_derivatives)), intercept_derivative)
