"""Bayesian networks and influence diagrams in the file formats of other tools.

`bayesian_network` defines the format-independent `Network`, and `validation` builds one. Each file format has a module
and a row in `registry`, through which `network_io` reads and writes. `mission_merge` turns a network into a mission.
"""
