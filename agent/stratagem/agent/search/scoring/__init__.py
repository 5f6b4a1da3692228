"""Scoring and ranking of plans: the scorer, its fidelity, the archive of the best plans, and the final selection."""
