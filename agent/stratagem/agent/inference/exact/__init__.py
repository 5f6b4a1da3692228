"""Exact inference by variable elimination, and its mini-bucket and max-sum relaxations."""
