"""Readers and writers of the files that users supply: missions, plans, run logs, CSV tables and Bayesian networks."""
