"""A run or a sweep goes on only with objects that compute what its own did."""

import json
import subprocess
import sys

import gymnasium
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from purejaxppo import Config, runs
from tests.probes import box, discrete


class Pays:
    auto_reset = False

    def __init__(self, prize):
        self.prize = prize

    def observation_space(self, params):
        return box(0, 1, (1,))

    def action_space(self, params):
        return discrete(2)

    def reset(self, key, params):
        return jnp.ones(1), jnp.int32(0)

    def step(self, key, state, action, params):
        return jnp.ones(1), state, self.prize, True, False, {}


class PaysOnHost(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)

    def __init__(self, prize):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        reward = np.random.default_rng().random() if self.prize is None else self.prize * action
        return np.ones(1, np.float32), float(reward), True, False, {}


class Bonus:
    def __init__(self, size):
        self.table = np.full(2, size, np.float32)

    def after_rollout(self, update):
        return {"reward": update.reward + self.table.sum()}


def config_with(**changes):
    sizes = {"total_timesteps": 16, "num_envs": 2, "num_steps": 8, "hidden_sizes": ()}
    return Config(**{"env": Pays(1.0), "kernel": "xla", **sizes, **changes})


OBJECTS = {
    "env": lambda x: {"env": Pays(x)},
    "env on the host": lambda x: {"env": PaysOnHost(x)},
    "optimizer": lambda x: {"optimizer": lambda rate: optax.sgd(rate, momentum=x / 10)},
    "extensions": lambda x: {"extensions": [Bonus(x)]},
    "schedules.ent_coef": lambda x: {"schedules": {"ent_coef": lambda progress: x * progress}},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTS)
def test_a_resume_refuses_another_object(name, tmp_path):
    first, same, other = (config_with(**OBJECTS[name](x)) for x in (1.0, 1.0, 5.0))
    run = runs.train(first, tmp_path)
    with pytest.raises(ValueError, match=f"began with another .*{name.split()[0]}.*new folder"):
        runs.resume(run, config=other, total_timesteps=32)
    assert runs.read_metrics(runs.resume(run, config=same, total_timesteps=32))["step"].size == 2


@pytest.mark.slow
def test_an_environment_that_ignores_its_seed_is_not_taken_for_another(tmp_path):
    run = runs.train(config := config_with(env=PaysOnHost(None)), tmp_path)
    assert runs.resume(run, config=config) == run


@pytest.mark.slow
@pytest.mark.parametrize("edit", [lambda x: x.pop("own_code"), lambda x: x.update(jax="0.1")])
def test_a_folder_whose_digest_is_missing_or_of_other_versions_goes_on(edit, tmp_path):
    file = runs.train(config_with(), tmp_path) / "config.json"
    edit((metadata := json.loads(file.read_text()))["versions"])
    file.write_text(json.dumps(metadata))
    assert runs.resume(tmp_path, config={"env": Pays(5.0)}) == tmp_path


def swept(folder, prize):
    config, space = config_with(env=Pays(prize)), {"learning_rate": [1e-3, 1e-2]}
    return runs.sweep(config, space, folder, seeds=1, fresh_seeds=0, num_episodes=2)


@pytest.mark.slow
def test_a_sweep_refuses_another_environment_and_takes_its_own_in_a_new_process(tmp_path):
    script = f"from {__name__} import swept; swept({str(tmp_path)!r}, 1.0)"
    subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(ValueError, match="began with another env"):
        swept(tmp_path, 5.0)
    assert swept(tmp_path, 1.0).trials[0].score == 1
