"""Gradient-boosted regression trees on the grouped softmax loss, by XGBoost (Chen and Guestrin, 2016).

The loss is XGBoost's custom objective, so each tree is one Newton step with a diagonal Hessian. Cross-validation
selects the number of trees. The fitted trees are converted to a `TreeEnsemble`, so that scoring does not need XGBoost.
"""

import json
from math import ceil
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stratagem.agent.advisor.features import EncodedChoiceSets
from stratagem.agent.advisor.models.softmax_loss import SoftmaxLoss
from stratagem.agent.advisor.models.training_data import FittedModel, TrainingData
from stratagem.agent.advisor.models.tree_ensemble import (
    INTERNAL_NODE_LIMIT,
    NODE_LIMIT,
    ROOT_NODE,
    TREE_DEPTH,
    TreeEnsemble,
)
from stratagem.agent.runtime.arrays import Floats, Ints

if TYPE_CHECKING:
    from xgboost import Booster

LEARNING_RATE = 0.13
LEAF_L2_PENALTY = 5.0

_MAX_LEAF_COUNT = 20
_MAX_TUNING_TREE_COUNT = 130
_TREE_COUNT_STRIDE = 5  # Cross-validation compares the multiples of this count.
# The final model has more data than a fold, and so supports more trees: by this factor, and by this power of the
# number of batches.
_FINAL_TREE_COUNT_FACTOR = 1.1
_BATCH_COUNT_EXPONENT = 0.25

# The columns that are sampled for each split. Few of them decorrelate the trees, which suits noisy choices.
_SPLIT_COLUMN_FRACTION = 0.13
_MIN_SPLIT_COLUMN_COUNT = 4

# A leaf needs the Hessian mass that some average rows have before training: one row for this many, within limits.
_ROWS_PER_MIN_LEAF_ROW = 1000
_MIN_LEAF_ROW_LIMITS = (2.5, 50)

_MIN_LEVEL_ROW_FRACTION = 0.04  # The trees ignore rarer category levels, which the conditional logit models better.
_VALUE_DECIMALS = 7  # Rounding shortens the model file.


class HeapTree(NamedTuple):
    """One tree in the heap order of `TreeEnsemble`.

    Attributes:
        split_columns: [internal node] See `TreeEnsemble.column`.
        thresholds: [internal node] See `TreeEnsemble.cut`.
        value_changes: [node] See `TreeEnsemble.gain`.
    """

    split_columns: Floats
    thresholds: Floats
    value_changes: Floats


def fit_gradient_boosting(training_data: TrainingData) -> FittedModel[TreeEnsemble]:
    """Select the number of trees by cross-validation, and then boost on each batch in turn."""
    columns = _select_split_columns(training_data.tuning_set)

    def score_fold(train_set: EncodedChoiceSets, test_set: EncodedChoiceSets) -> list[Floats]:
        booster = train_booster(train_set, columns, training_data, _MAX_TUNING_TREE_COUNT)
        inputs = np.ascontiguousarray(test_set.design_matrix[:, columns])
        increments = [
            booster.inplace_predict(inputs, iteration_range=(start, start + _TREE_COUNT_STRIDE))
            for start in range(0, _MAX_TUNING_TREE_COUNT, _TREE_COUNT_STRIDE)
        ]
        return list(np.cumsum(increments, axis=0, dtype=np.float64))

    best_index, out_of_fold_scores = training_data.cross_validate(score_fold)
    batch_count = training_data.batch_count
    tuned_tree_count = (best_index + 1) * _TREE_COUNT_STRIDE
    tree_count = tuned_tree_count * _FINAL_TREE_COUNT_FACTOR * batch_count**_BATCH_COUNT_EXPONENT
    trees: list[HeapTree] = []
    for batch in training_data.iterate_batches():
        initial_scores = None
        if trees:
            ensemble = build_ensemble(trees)
            initial_scores = ensemble.compute_contributions(batch).sum(axis=1) + ensemble.base
        booster = train_booster(batch, columns, training_data, ceil(tree_count / batch_count), initial_scores)
        trees += extract_trees(booster, columns)
    return FittedModel(build_ensemble(trees), out_of_fold_scores)


def train_booster(
    data: EncodedChoiceSets,
    columns: Ints,
    training_data: TrainingData,
    tree_count: int,
    initial_scores: Floats | None = None,
) -> Booster:
    """Boost `tree_count` trees on the softmax loss.

    Args:
        data: The decisions to fit.
        columns: The columns of the design matrix that the trees may test.
        training_data: Supplies the choice mode and the seed.
        tree_count: The number of boosting rounds.
        initial_scores: [row] The scores of earlier trees, if any. The booster's predictions do not include them.
    """
    import xgboost

    loss = SoftmaxLoss(data, training_data.choice_mode)
    zero_scores = np.zeros(data.row_count)
    offsets = zero_scores if initial_scores is None else initial_scores

    def compute_derivatives(scores: Floats, _: object) -> tuple[Floats, Floats]:
        derivatives = loss.evaluate(scores + offsets)
        return derivatives.gradient, derivatives.hessian

    min_leaf_row_count = np.clip(data.row_count / _ROWS_PER_MIN_LEAF_ROW, *_MIN_LEAF_ROW_LIMITS)
    parameters = {
        "tree_method": "hist",
        "grow_policy": "lossguide",
        "max_depth": TREE_DEPTH,
        "max_leaves": _MAX_LEAF_COUNT,
        "learning_rate": LEARNING_RATE,
        "reg_lambda": LEAF_L2_PENALTY,
        "min_child_weight": min_leaf_row_count * loss.evaluate(zero_scores).hessian.mean(),
        "colsample_bynode": min(max(_SPLIT_COLUMN_FRACTION, _MIN_SPLIT_COLUMN_COUNT / len(columns)), 1.0),
        "base_score": 0.0,
        "seed": training_data.rules.training.seed,
    }
    inputs = xgboost.QuantileDMatrix(data.design_matrix[:, columns])
    return xgboost.train(parameters, inputs, tree_count, obj=compute_derivatives)


def extract_trees(booster: Booster, columns: Ints) -> list[HeapTree]:
    """Convert the trees of `booster`, whose feature i is column `columns[i]` of the design matrix, to heap order."""
    dumps = booster.get_dump(dump_format="json", with_stats=True)
    return [_convert_tree(json.loads(dump), columns) for dump in dumps]


def build_ensemble(trees: list[HeapTree]) -> TreeEnsemble:
    """Stack `trees` into their stored form."""
    value_changes = np.array([tree.value_changes for tree in trees])
    return TreeEnsemble(
        column=np.array([tree.split_columns for tree in trees]),
        cut=np.array([tree.thresholds for tree in trees]),
        gain=value_changes,
        base=value_changes[:, ROOT_NODE].sum(),
    )


def _select_split_columns(data: EncodedChoiceSets) -> Ints:
    """Return the columns of the design matrix without those of rare category levels, unless no other is left."""
    layout = data.encoding.layout
    columns = np.arange(len(layout.column_features))
    is_level = (columns >= layout.numeric_count) & (columns < layout.basic_count)
    is_candidate_name = layout.column_features == layout.candidate_feature
    is_frequent = data.design_matrix.mean(axis=0) > _MIN_LEVEL_ROW_FRACTION
    selected_columns = columns[~is_level | is_candidate_name | is_frequent]
    return selected_columns if len(selected_columns) else columns


def _convert_tree(root: dict[str, Any], columns: Ints) -> HeapTree:
    """Convert one tree of XGBoost's JSON dump. An internal node's value is the cover-weighted mean of its children."""
    split_columns = np.zeros(INTERNAL_NODE_LIMIT)
    thresholds = np.zeros(INTERNAL_NODE_LIMIT)
    value_changes = np.zeros(NODE_LIMIT)

    def convert_subtree(node: dict[str, Any], heap_index: int) -> float:
        """Fill in the subtree below `node`, and return the value of `node`."""
        if "leaf" in node:
            return float(node["leaf"])
        split_columns[heap_index] = columns[int(node["split"].removeprefix("f"))]
        # XGBoost goes right if value >= threshold in single precision, and `TreeEnsemble` if value > threshold.
        thresholds[heap_index] = np.nextafter(np.float32(node["split_condition"]), np.float32(-np.inf))
        child_by_id = {child["nodeid"]: child for child in node["children"]}
        left_child = child_by_id[node["yes"]]
        right_child = child_by_id[node["no"]]
        left_value = convert_subtree(left_child, 2 * heap_index)
        right_value = convert_subtree(right_child, 2 * heap_index + 1)
        left_weight = left_child["cover"] / (left_child["cover"] + right_child["cover"])
        value: float = left_weight * left_value + (1 - left_weight) * right_value
        value_changes[2 * heap_index] = left_value - value
        value_changes[2 * heap_index + 1] = right_value - value
        return value

    value_changes[ROOT_NODE] = convert_subtree(root, ROOT_NODE)
    return HeapTree(split_columns, thresholds, value_changes.round(_VALUE_DECIMALS))
