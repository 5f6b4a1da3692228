"""Reference forward algorithms for hidden Markov models, which share no code with the product.

A *unit* is a hidden binary chain that starts good, turns bad with an *onset* probability, and is repaired with
`REPAIR_PROBABILITY`. Its noisy alarm gives *readings* [step, unit]: 1, 0, or `MISSING`.
"""

from itertools import product

import numpy as np
from scipy.special import logsumexp

MISSING = -1
REPAIR_PROBABILITY = 0.2
HIT_RATE = 0.8
FALSE_ALARM_RATE = 0.1
READING_LIKELIHOODS = np.array([[0.9, 0.2], [0.1, 0.8], [1, 1]])  # [reading, is bad]; `MISSING` is the last row


def compute_moments(weights, values):
    """Return the mean and the standard deviation of `values` under normalized `weights`, which are broadcast."""
    mean = (weights * values).sum()
    return mean, np.sqrt((weights * (values - mean) ** 2).sum())


def sample_readings(seed, step_count, unit_count, onset, observed_fraction, repair=REPAIR_PROBABILITY):
    """Return the readings [step, unit] of independent units."""
    rng = np.random.default_rng(seed)
    is_bad = np.zeros(unit_count, bool)
    readings = np.empty((step_count, unit_count), int)
    for step_readings in readings:
        is_bad = rng.random(unit_count) < np.where(is_bad, 1 - repair, onset)
        alarms = rng.random(unit_count) < np.where(is_bad, HIT_RATE, FALSE_ALARM_RATE)
        step_readings[:] = np.where(rng.random(unit_count) < observed_fraction, alarms, MISSING)
    return readings


def filter_units(log_prior, onset, readings, hit_rate=HIT_RATE, false_alarm_rate=FALSE_ALARM_RATE):
    """Filter units that are independent given a static hypothesis, such as the values of the parameters.

    Args:
        log_prior: [hypothesis] the unnormalized log prior.
        onset: The probability that a good unit turns bad in a step, broadcast to [hypothesis, unit].
        readings: [step, unit].
        hit_rate: The probability of an alarm from a bad unit, broadcast likewise.
        false_alarm_rate: The probability of an alarm from a good unit, broadcast likewise.

    Returns:
        The posterior [hypothesis], and the probability [unit] of being bad at the last step.
    """
    log_weights = np.array(log_prior, float)
    bad = np.zeros((len(log_weights), readings.shape[1]))
    for step_readings in readings:
        bad = bad * (1 - REPAIR_PROBABILITY) + (1 - bad) * onset
        bad_likelihood = _compute_likelihood(step_readings, hit_rate)
        good_likelihood = _compute_likelihood(step_readings, false_alarm_rate)
        evidence = bad * bad_likelihood + (1 - bad) * good_likelihood
        bad = bad * bad_likelihood / evidence
        log_weights += np.log(evidence).sum(axis=1)
    weights = np.exp(log_weights - logsumexp(log_weights))
    return weights, weights @ bad


def _compute_likelihood(step_readings, alarm_rate):
    return np.where(step_readings == MISSING, 1, np.where(step_readings == 1, alarm_rate, 1 - alarm_rate))


def filter_two_causes(readings):
    """Return the result of `filter_units` for `build_two_cause_mission`. The hypotheses are (hot, damp) in binary."""
    log_prior = np.log(np.outer([0.7, 0.3], [0.4, 0.6])).ravel()
    onsets = np.array([0.02, 0.1, 0.06, 0.3])
    return filter_units(log_prior, onsets[:, None], readings)


def filter_switching_cause(readings):
    """Return the probabilities [step, 1 + unit] of the cause and the units of `build_switching_cause_mission`."""
    variable_count = 1 + readings.shape[1]
    joint = np.zeros((2,) * variable_count)
    joint.flat[0] = 1
    joint_states = np.array(list(product((0, 1), repeat=variable_count)))
    probabilities = []
    for step_readings in readings:
        joint = np.tensordot([[0.9, 0.2], [0.1, 0.8]], joint, 1)
        for cause_state, onset in enumerate((0.01, 0.4)):
            transition = build_unit_transition(onset)
            for unit, reading in enumerate(step_readings):
                updated = np.moveaxis(joint[cause_state], unit, -1) @ (transition * READING_LIKELIHOODS[reading])
                joint[cause_state] = np.moveaxis(updated, -1, unit)
        joint /= joint.sum()
        probabilities.append(joint.ravel() @ joint_states)
    return np.array(probabilities)


def build_unit_transition(onset, repair=REPAIR_PROBABILITY):
    """Return the transition matrix [was bad, is bad] of a unit."""
    return np.array([[1 - onset, onset], [repair, 1 - repair]])


def smooth_chain(initial, transition, likelihoods):
    """Run forward-backward on a chain; return the posteriors [step, state] and the log probability of the evidence.

    `initial` is the distribution at step 0, and `likelihoods` [step, state] begin at step 1.
    """
    filtered = []
    log_evidence = 0.0
    forward = np.array(initial, float)
    for likelihood in likelihoods:
        forward = forward @ transition * likelihood
        log_evidence += np.log(forward.sum())
        forward /= forward.sum()
        filtered.append(forward)
    posteriors = np.array(filtered)
    backward = np.ones(len(forward))
    for step in range(len(likelihoods) - 1, 0, -1):
        backward = transition @ (backward * likelihoods[step])
        backward /= backward.sum()
        posteriors[step - 1] *= backward
    return posteriors / posteriors.sum(axis=1, keepdims=True), log_evidence
