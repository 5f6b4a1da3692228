"""Training and retraining of an advisor's model.

- `feature_fitting` infers the feature encoding, and `model_selection` fits and selects the models.
- `champion_challenger` compares a new model with the serving one, and `drift` detects a change of preferences.
- `worker` runs that comparison in a subprocess, and `scheduler` decides when, and records the result.
"""
