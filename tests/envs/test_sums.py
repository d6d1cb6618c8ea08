"""The faster form of the sums in MuJoCo's line search."""

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.envs.sums import with_fast_sums


def search(matrix):
    """As in MJX, the sum is in a branch, in a scan, in a while loop, under `jit`."""

    def iteration(total, _):
        return jax.lax.cond(total[0] < 1e9, lambda: total + matrix.sum(0), lambda: total), None

    def body(total):
        return jax.lax.scan(iteration, total, length=2)[0]

    start = jnp.zeros(matrix.shape[1])
    return {"total": jax.jit(lambda: jax.lax.while_loop(lambda x: x[0] == 0, body, start))()}


def test_narrow_sums_keep_their_values_and_change_form_only_on_a_cpu():
    for columns in (3, 4):
        matrices = np.arange(1, 1 + 2 * 30 * columns, dtype=np.float32).reshape(2, 30, columns)
        function = jax.jit(jax.vmap(with_fast_sums(search)))
        np.testing.assert_array_equal(function(matrices)["total"], 2 * matrices.sum(1))
        for platform in ("cpu", "cuda"):
            text = function.trace(matrices).lower(lowering_platforms=(platform,)).as_text()
            assert ("reducer(" in text) == (platform == "cpu" and columns == 3)
