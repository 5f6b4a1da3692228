"""The kinds of choice model, each with its stored form, its additive feature contributions and its fitting procedure.

- `binary_logistic`, `mlp`: the two models of Kelemen and Liang, which classify each row independently.
- `conditional_logit`, `gradient_boosting`: models that minimize `softmax_loss`. `tree_ensemble` evaluates the trees.
- `training_data`: the mini-batches and cross-validation folds that all of them use.

SciPy, scikit-learn and XGBoost are slow to import and are needed only for fitting, so functions import them locally.
"""
