from types import SimpleNamespace

import jax
import numpy as np
import pytest

from purejaxppo import clipped_objective
from purejaxppo.algorithms.ppo import approx_kl, value_error


@pytest.mark.parametrize(
    ("advantage", "ratio", "objective", "slope"),
    [(2, 1.5, 2.4, 0), (2, 0.5, 1.0, 2), (-2, 1.5, -3.0, -2), (-2, 0.5, -1.6, 0), (2, 1.0, 2, 2)],
)
def test_clipped_objective_known_answers(advantage, ratio, objective, slope):
    value, derivative = jax.value_and_grad(clipped_objective)(ratio, advantage, 0.2)
    assert (value, derivative) == pytest.approx((objective, slope))


def test_clipped_objective_caps_gains_and_never_losses():
    rng = np.random.default_rng(0)
    ratio, advantages, eps = rng.lognormal(size=999), rng.normal(size=999), rng.random(999)
    capped = np.where(advantages > 0, np.minimum(ratio, 1 + eps), np.maximum(ratio, 1 - eps))
    np.testing.assert_allclose(clipped_objective(ratio, advantages, eps), capped * advantages, 1e-5)


def test_clipped_objective_refuses_a_column_against_a_row():
    with pytest.raises(AssertionError, match="rank"):
        clipped_objective(np.ones(3), np.ones((3, 1)), 0.2)


def test_value_clipping_takes_the_larger_error():
    old = SimpleNamespace(value=np.zeros(3), target=np.ones(3))
    errors = value_error(np.array([0.1, 0.9, -1.0]), old, 0.2)
    np.testing.assert_allclose(errors, [0.81, 0.64, 4.0], 1e-6)


def test_approx_kl_averages_to_the_true_kl():
    old, new = np.array([0.2, 0.3, 0.5]), np.array([0.4, 0.4, 0.2])
    assert old @ approx_kl(np.log(new / old)) == pytest.approx(old @ np.log(old / new), 1e-5)
