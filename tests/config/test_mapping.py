import pytest

from purejaxppo import CNN, GRU, Config, make_train, make_trainer
from purejaxppo.config import Range, as_config


def test_purejaxrl_keys_work_and_the_mapping_is_untouched():
    mapping = {
        "LR": 2.5e-4,
        "NUM_ENVS": 4,
        "TOTAL_TIMESTEPS": 5e5,
        "VF_COEF": 0.5,
        "Env_Name": "CartPole-v1",
        "NORMALIZE_ENV": True,
        "DEBUG": True,
        "NUM_UPDATES": 976.0,
    }
    before = dict(mapping)
    assert make_trainer(mapping).config == Config(
        env="CartPole-v1",
        learning_rate=2.5e-4,
        num_envs=4,
        total_timesteps=500_000,
        vf_coef=0.5,
        normalize_obs=True,
        normalize_reward=True,
    )
    assert mapping == before


def test_a_networks_settings_have_dotted_names():
    by_name = as_config({"env": "a", "NETWORK": "gru", "Network.Size": 8})
    assert by_name.network == GRU(size=8)
    by_object = as_config({"env": "a", "network": CNN(channels=[4]), "network.strides": [2]})
    assert by_object.network == CNN(channels=(4,), strides=(2,))


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"env": "CartPole-v1", "NUM_ENV": 4}, "'NUM_ENV'.*Did you mean 'num_envs'"),
        ({"env": "CartPole-v1", "LR": 1, "learning_rate": 2}, "both set learning_rate"),
        ({"env": "CartPole-v1", 3: 4}, "Unknown config key 3"),
        ({"env": "CartPole-v1", "MINIBATCH_SIZE": 3}, "MINIBATCH_SIZE=3.*make it 256"),
        ({"env": "CartPole-v1", "network.size": 8}, "of network='gru', not of 'mlp'"),
        ({"env": "CartPole-v1", "network.sise": 8}, "Did you mean 'network.size'"),
        ({"lr": 1}, "needs an env"),
        ("CartPole-v1", "Config or a mapping"),
    ],
)
def test_a_bad_mapping_is_refused(mapping, message):
    with pytest.raises(ValueError, match=message):
        make_train(mapping)


def test_an_environments_entries_have_dotted_names_and_keep_their_case():
    config = as_config({"env": "a", "env_params": {"m": 1}, "ENV_PARAMS.M": 2, "env_kwargs.N": 3})
    assert (config.env_params, config.env_kwargs) == ({"m": 1, "M": 2}, {"N": 3})


def test_randomised_fields_that_differ_only_in_case_stay_apart():
    ranges = {"M": Range(1, 2), "m": Range(3, 4)}
    config = as_config({"env": "Pendulum-v1"} | {f"RANDOMIZE.{x}": y for x, y in ranges.items()})
    assert config.randomize == ranges
