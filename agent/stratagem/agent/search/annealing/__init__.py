"""Simulated annealing on the incremental circuit: the kernel, its objective, its scenarios and its cooling schedule."""
