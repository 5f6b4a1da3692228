"""Infrastructure without knowledge of missions: compilation, budgets, caches and array helpers."""
