"""Simulation of missions, to evaluate an agent before it is deployed.

`simulate` estimates a policy's expected payoff over many episodes. `World` is the environment of one episode, for
driving an agent step by step. `replay` sends a recorded log to an agent. `example` loads a bundled mission.
"""

from stratagem.simulations.evaluation import Simulation, simulate
from stratagem.simulations.examples import example
from stratagem.simulations.replay import Replay, replay
from stratagem.simulations.world import World

__all__ = ["Replay", "Simulation", "World", "example", "replay", "simulate"]
