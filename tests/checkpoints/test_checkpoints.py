import json
from functools import partial

import gymnax
import jax
import jax.numpy as jnp
import optax
import pytest

from purejaxppo import CNN, Config, load_checkpoint, make_trainer, save_checkpoint
from purejaxppo.checkpoints import folder
from purejaxppo.checkpoints.names import by_stored_name
from purejaxppo.config.records import from_record, to_record
from tests.helpers import assert_same_bits, keys, tiny_config
from tests.probes import Probe

CONFIG = tiny_config("tests.probes:Probe", normalize_obs=True, env_params={"clock": 1.0})


@pytest.fixture(scope="module")
def state():
    """Two by three agents, with overrides of their own."""
    init = jax.vmap(jax.vmap(make_trainer(CONFIG).init, (0, None, None)), (None, 0, 0))
    return jax.jit(init)(keys(3), {"gamma": jnp.array([0.5, 0.6])}, {"length": jnp.array([7, 8])})


@pytest.mark.slow
def test_a_batch_of_states_comes_back_with_its_config(state, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_checkpoint("a/b", CONFIG, jax.tree.map(jnp.zeros_like, state))
    save_checkpoint("a/b", CONFIG, state)  # in place of the first
    with pytest.raises(ValueError, match=r"names the code 'tests\.probes:Probe'.*config="):
        load_checkpoint("a/b")
    config, loaded = load_checkpoint("a/b", {"env": CONFIG.env})
    assert config == CONFIG
    assert_same_bits(loaded, state)
    assert jax.tree.map(jax.typeof, loaded) == jax.tree.map(jax.typeof, state)
    assert len(list((tmp_path / "a/b").iterdir())) == 2


def test_a_checkpoint_opens_from_a_folder_whose_name_is_a_pattern(state, tmp_path):
    save_checkpoint(tmp_path / "[ours] *?" / "saved", CONFIG, state)
    _, loaded = load_checkpoint(tmp_path / "[ours] *?" / "saved", {"env": CONFIG.env})
    assert_same_bits(loaded, state)


def test_a_traced_setting_that_was_added_later_gets_its_default(state, tmp_path, monkeypatch):
    def without_vf_coef(function):
        return lambda x: {name: y for name, y in function(x).items() if "vf_coef" not in name}

    with monkeypatch.context() as as_before:
        for name in ("to_record", "_named_arrays"):
            as_before.setattr(folder, name, without_vf_coef(getattr(folder, name)))
        save_checkpoint(tmp_path, CONFIG, state)
    assert "vf_coef" not in (tmp_path / "checkpoint.json").read_text()
    assert_same_bits(load_checkpoint(tmp_path, {"env": CONFIG.env})[1], state)


class Keyed(Probe):
    """Its state has a typed key, and an empty array as MuJoCo's does."""

    def reset(self, key, params):
        obs, state = super().reset(key, params)
        return obs, (state, key, jnp.zeros((0, 3)))

    def step(self, key, state, action, params):
        obs, inner, *rest = Probe().step(state[1], state[0], action, params)
        return obs, (inner, key, state[2]), *rest


@pytest.mark.slow
def test_own_objects_must_be_passed_again_and_then_training_goes_on_alike(tmp_path):
    config = tiny_config(Keyed(), optimizer=optax.rmsprop)
    trainer = make_trainer(config)
    run = jax.jit(partial(trainer.run, num_updates=2))
    halfway = run(jax.jit(trainer.init)(jax.random.key(0))).state
    save_checkpoint(tmp_path, config, halfway)
    with pytest.raises(ValueError, match=r"env=Keyed and optimizer=rmsprop by name only.*config="):
        load_checkpoint(tmp_path)
    assert_same_bits(run(load_checkpoint(tmp_path, config)[1]).metrics, run(halfway).metrics)


def test_what_does_not_fit_is_explained(state, tmp_path):
    save_checkpoint(path := tmp_path / "saved", CONFIG, state)
    with pytest.raises(ValueError, match=r"hidden_sizes=\[8\], but the config has \[5\]"):
        load_checkpoint(path, CONFIG.replace(hidden_sizes=(5,)))
    with pytest.raises(ValueError, match=r"doesn't fit.*has shape.*but the config makes it"):
        load_checkpoint(path, CONFIG.replace(num_envs=8))
    with pytest.raises(ValueError, match=r"only one of them has critic_optimizer/"):
        load_checkpoint(path, CONFIG.replace(extra_critic_steps=1))
    with pytest.raises(ValueError, match="holds other files"):
        save_checkpoint(tmp_path, CONFIG, state)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        load_checkpoint(tmp_path / "absent")

    manifest = json.loads((path / "checkpoint.json").read_text())
    (path / "checkpoint.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        load_checkpoint(path)


@pytest.mark.parametrize(
    "settings",
    [
        {"network": "gru", "clip_eps": float("inf"), "target_kl": 0.02},
        {"network": CNN(channels=(2, 3)), "hidden_sizes": ()},
        {"env_kwargs": {"mode": "on", "size": "3"}, "env_params": {"limit": float("inf")}},
    ],
)
def test_a_config_survives_json(settings):
    config = Config(env="e", **settings)
    assert from_record(json.loads(json.dumps(to_record(config), allow_nan=False)), "") == config


def test_a_params_object_is_recorded_field_by_field():
    params = gymnax.make("Acrobot-v1")[1].replace(dt=0.5)
    config = from_record(to_record(Config(env="Acrobot-v1", env_params=params)), "")
    assert_same_bits(make_trainer(config).env.default_params, params)


@pytest.mark.slow
def test_muon_goes_on_from_a_checkpoint_under_names_that_stay(tmp_path):
    config = tiny_config("Pendulum-v1", optimizer="muon")
    trainer = make_trainer(config)
    update = jax.jit(lambda state: trainer.run(state, 1).state)
    state = update(jax.jit(trainer.init)(keys(1)[0]))
    save_checkpoint(tmp_path / "a", config, state)
    loaded_config, loaded = load_checkpoint(tmp_path / "a")
    assert loaded_config == config
    assert_same_bits(update(loaded), update(state))
    # They are Optax's. If it changes them, stored runs need a migration.
    names = [name for name in by_stored_name(state) if name.startswith("optimizer/")]
    assert {name.partition("/actor")[0].partition("/critic")[0] for name in names} == {
        f"optimizer/inner_states/{part}/inner_state/0/{name}"
        for part, own in (("adam", "nu"), ("muon", "ns_coeffs"))
        for name in ("count", "mu", own)
    }
