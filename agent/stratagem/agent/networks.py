"""Bayesian networks: reading and writing their files, conversion to and from pgmpy, and learning from data."""

from stratagem.agent.formats.networks.bayesian_network import Network
from stratagem.agent.formats.networks.network_io import load_network, parse_network, serialize_network
from stratagem.agent.formats.networks.pgmpy_adapter import from_pgmpy, to_pgmpy
from stratagem.agent.learning.learner import learn
from stratagem.agent.learning.messages import Learning, LearningResult

__all__ = [
    "Learning",
    "LearningResult",
    "Network",
    "from_pgmpy",
    "learn",
    "load_network",
    "parse_network",
    "serialize_network",
    "to_pgmpy",
]
