import numpy as np
import pytest
from scipy import stats

from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean


@pytest.mark.parametrize("seeds", [1, 3, 4, 7, 16])
def test_the_interquartile_mean_is_scipys_and_skips_what_is_unknown(seeds):
    values = np.random.default_rng(seeds).normal(size=(seeds, 5))
    padded = np.vstack([np.full(5, np.nan), values, np.full(5, -np.inf)])
    np.testing.assert_allclose(interquartile_mean(padded), stats.trim_mean(values, 0.25))
    assert np.isnan(interquartile_mean(np.full(seeds, np.nan)))


def test_the_interval_is_close_to_scipys():
    values = np.random.default_rng(0).normal(size=(30, 2))
    expected = stats.bootstrap(
        [values], lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", rng=0
    )
    np.testing.assert_allclose(bootstrap_interval(values), expected.confidence_interval, atol=0.05)
    assert np.isnan(bootstrap_interval(values[:1])).all()
