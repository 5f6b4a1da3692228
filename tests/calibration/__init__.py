"""Seeded calibration of the agent's estimates against exact oracles that share no code with the product."""
