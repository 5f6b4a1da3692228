"""Queries whose evidence has a probability far below the floating-point range.

The oracles work in log space: enumeration of the hidden nodes of a static network, and the forward-backward
algorithm for a temporal one.
"""

import random
from itertools import product

import numpy as np

from tests.calibration.belief_checks import QueryCase
from tests.calibration.generation import format_bif, label_states, sample_distribution
from tests.calibration.hmm import HiddenMarkovMixture, compute_log, log_sum

STATES = ["s0", "s1", "s2"]
XDSL_STATES = '<state id="s0"/><state id="s1"/>'


def sample_static_network(rng):
    """Return the hidden variables and the observed ones, each as `{name: (parents, table)}`."""
    hidden = {}
    for index in range(rng.randint(1, 6)):
        parents = rng.sample(list(hidden), min(len(hidden), rng.randint(1, 2)))
        shape = [hidden[parent][1].shape[-1] for parent in parents]
        state_count = rng.randint(2, 3)
        rows = [sample_distribution(rng, state_count) for _ in np.ndindex(*shape)]
        hidden[f"h{index}"] = (parents, np.reshape(rows, [*shape, state_count]))
    targets = rng.sample(list(hidden), min(len(hidden), rng.randint(1, 2)))
    sensors = []
    for target in targets:
        state_count = hidden[target][1].shape[-1]
        parent = target
        if rng.random() < 0.4:
            # Half of the evidence reaches the target through a deterministic copy, and so in a separate message.
            parent = f"copy_{target}"
            hidden[parent] = ([target], np.eye(state_count))
        decades, repeat_count = rng.choice([(200, 2), (200, 3), (300, 2), (90, 4), (12, 30)])
        for favoured_state, _ in product(range(state_count), range(repeat_count)):
            likelihoods = np.array([rng.uniform(0.4, 0.6) * 10.0**-decades for _ in range(state_count)])
            likelihoods[favoured_state] = rng.uniform(0.4, 0.6)
            sensors.append(([parent if favoured_state else target], np.column_stack([1 - likelihoods, likelihoods])))
    if rng.random() < 0.3:
        rng.shuffle(sensors)
    return hidden, {f"w{index}": sensor for index, sensor in enumerate(sensors)}


def compute_static_marginals(hidden, sensors):
    """Return the marginals of `hidden`, given that every sensor is in state 1."""
    state_counts = [table.shape[-1] for _, table in hidden.values()]
    assignments = dict(zip(hidden, np.indices(state_counts).reshape(len(hidden), -1), strict=True))
    log_joint = 0.0
    for name, (parents, table) in (hidden | sensors).items():
        indices = (*(assignments[parent] for parent in parents), assignments.get(name, 1))
        log_joint += compute_log(table)[indices]
    joint = np.exp(log_joint - log_sum(log_joint))
    return {
        name: label_states(STATES[:state_count], np.bincount(assignments[name], joint))
        for name, state_count in zip(hidden, state_counts, strict=True)
    }


def format_xdsl_table(name, attribute, parents, table):
    parent_element = f"<parents>{parents}</parents>" if parents else ""
    probabilities = " ".join(map(repr, np.ravel(table).tolist()))
    content = f"{XDSL_STATES}{parent_element}<probabilities>{probabilities}</probabilities>"
    return f'<cpt id="{name}" {attribute}>{content}</cpt>'


def generate_temporal_case(rng, settings):
    error_probability, phase_length = rng.choice([(0.01, 200), (1e-6, 70), (1e-40, 10), (1e-200, 3)])
    initial = sample_distribution(rng, 2)
    decay_rate = rng.choice([0, 0, 0.001])
    transition = np.array([[1, 0], [decay_rate, 1 - decay_rate]])
    confusion = np.array([[1 - error_probability, error_probability], [error_probability, 1 - error_probability]])
    signals = [0] * phase_length + [1] * (phase_length + rng.choice([0, 0, 0, -1, 1]))
    text = (
        '<?xml version="1.0"?><smile version="1.0" id="generated"><nodes>'
        + format_xdsl_table("mode", 'dynamic="plate"', "", initial)
        + format_xdsl_table("signal", 'dynamic="plate"', "mode", confusion)
        + f'</nodes><dynamic numslices="{len(signals)}">'
        + format_xdsl_table("mode", 'order="1"', "mode", transition)
        + "</dynamic></smile>"
    )
    # The first slice is step 1 of the question, and index 0 of the model.
    log_likelihood = compute_log(confusion[:, signals].T[:, None, :])
    model = HiddenMarkovMixture(compute_log([initial]), compute_log([transition]), log_likelihood)
    step = rng.choice([1, phase_length, len(signals)])
    given = {f"signal@{index + 1}": STATES[signal] for index, signal in enumerate(signals)}
    marginals = {"mode": label_states(STATES[:2], model.compute_posterior()[step - 1, 0])}
    return QueryCase("network.xdsl", text, {"given": given, "at": step}, settings, marginals)


def generate_case(seed):
    rng = random.Random(seed)
    settings = {"evaluations": 100, "seed": seed}
    if rng.random() < 0.25:
        return generate_temporal_case(rng, settings)
    hidden, sensors = sample_static_network(rng)
    question = {"given": dict.fromkeys(sensors, "s1")}
    marginals = compute_static_marginals(hidden, sensors)
    return QueryCase("network.bif", format_bif(hidden | sensors), question, settings, marginals)
