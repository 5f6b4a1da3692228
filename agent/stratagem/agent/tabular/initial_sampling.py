"""Samples the start of an episode, given the mission's `observed` section."""

from collections.abc import Callable

import numpy as np

from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.particles import Particle
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.relevance import find_ancestors
from stratagem.agent.model.step_structure import find_step_ancestors
from stratagem.agent.tabular.evidence import StepEvidence
from stratagem.agent.tabular.expansion import ImpossibleEvidenceError
from stratagem.agent.tabular.forward_pass import compute_joint_table, create_empty_table

type ParticleSampler = Callable[[np.random.Generator], Particle]


def create_initial_sampler(model: CompiledMission, history: History) -> ParticleSampler | None:
    """Return a sampler of the ancestors of the observations of steps 0 and 1, or None if those are impossible.

    Raises:
        NotTabularError: The ancestors have too many joint states.
    """
    initial = StepEvidence.from_history(model, history, 0)
    first = StepEvidence.from_history(model, history, 1)
    # Relative to step 0, a column is a variable of the network.
    evidence = StepEvidence(
        {**initial.fixed_states, **{model.get_variable(1, node): state for node, state in first.fixed_states.items()}},
        {
            **initial.likelihoods,
            **{model.get_variable(1, node): weights for node, weights in first.likelihoods.items()},
        },
    )
    first_nodes = find_step_ancestors(model, first.likelihoods)
    initial_nodes = find_ancestors(model, [*initial.likelihoods, *first.likelihoods])
    variables = [
        model.get_variable(step, node)
        for step, nodes in enumerate((initial_nodes, first_nodes))
        for node in sorted(nodes)
        if node >= len(model.actions.specs)
    ]
    try:
        table = compute_joint_table(model, create_empty_table(model), 0, evidence, variables)
    except ImpossibleEvidenceError:
        return None

    def sample_particle(rng: np.random.Generator) -> Particle:
        row = rng.choice(len(table.probabilities), p=table.probabilities / table.probabilities.sum())
        return Particle(np.zeros(0), {variable: table.columns[variable].item(row) for variable in variables})

    return sample_particle
