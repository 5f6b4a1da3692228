"""The cost model's estimates scale as their docstrings say."""

from pytest import approx

from stratagem.agent.runtime import cost_model


def test_elimination_is_linear_in_work_and_samples():
    assert cost_model.estimate_elimination_seconds(200, 96, 32) == approx(
        6 * cost_model.estimate_elimination_seconds(100, 32, 32)
    )


def test_more_lanes_make_elimination_faster():
    assert cost_model.estimate_elimination_seconds(100, 32, 32) < cost_model.estimate_elimination_seconds(100, 32, 1)


def test_marginals_share_their_passes_but_conjunctions_do_not():
    def estimate_passes(output_count, conjunction_count):
        return cost_model.estimate_exact_plan_seconds(1.0, 0, output_count, conjunction_count)

    assert estimate_passes(100, 0) == estimate_passes(1, 0)
    assert estimate_passes(100, 100) == 100


def test_likelihood_weighting_adds_time():
    unweighted_seconds = cost_model.estimate_sampled_plan_seconds(1000, 64, 10, 2, weighted_evidence_count=0)
    assert cost_model.estimate_sampled_plan_seconds(1000, 64, 10, 2, weighted_evidence_count=1) > unweighted_seconds


def test_move_time_is_bounded_for_large_circuits():
    assert cost_model.estimate_move_seconds(10**6) == cost_model.estimate_move_seconds(10**9)
