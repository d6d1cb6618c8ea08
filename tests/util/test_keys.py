import jax
import numpy as np
import pytest
from jax import random

from purejaxppo.util.keys import as_key
from tests.helpers import assert_same_bits, keys


def draws(key):
    first, second = random.split(key)
    return (
        random.key_data(random.split(first, (2, 3))),
        random.key_data(random.fold_in(second, 7)),
        random.bits(first, (3, 5)),
        random.bits(first, (5,), "uint8"),
        random.uniform(second),
        random.randint(second, (4,), 0, 100),
    )


def test_the_unrolled_generator_gives_the_bits_of_jaxs_own():
    unrolled = jax.jit(jax.vmap(lambda key: draws(as_key(key))))(keys(50))
    assert_same_bits(unrolled, jax.jit(jax.vmap(draws))(keys(50)))


def test_legacy_and_typed_keys_agree():
    assert as_key(random.PRNGKey(3)) == as_key(random.key(3))


def test_keys_of_another_kind_stay_distinct():
    assert as_key(random.key(0, impl="rbg")) != as_key(random.key(1, impl="rbg"))


@pytest.mark.parametrize("key", [0, None, np.float32(1)])
def test_a_seed_is_not_a_key(key):
    with pytest.raises(ValueError, match=r"jax\.random\.key"):
        as_key(key)


def test_a_batch_of_keys_asks_for_vmap():
    with pytest.raises(ValueError, match="vmap"):
        as_key(keys(3))
