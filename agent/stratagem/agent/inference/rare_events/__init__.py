"""Estimators and bounds for outcomes that are too rare for plain Monte Carlo."""
