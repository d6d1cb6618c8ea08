from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import GRU, load_policy, make_sharded_trainer, make_train, make_trainer, runs
from purejaxppo.agent.policy import forward
from purejaxppo.cli import main
from purejaxppo.rewards import KLPenalty, load_demonstrations
from tests.helpers import assert_close, assert_same_bits, keys, pick, random_policy, tiny_config
from tests.probes import Everything, Probe, Target

CUES = (np.float32([[-1, 0, 0], [1, 0, 0]]),)
BANDIT = tiny_config(
    "tests.probes:Probe",
    env_params={"length": 1, "reward": 0.0, "match_reward": 1.0},
    num_envs=64,
    total_timesteps=512 * 150,
    learning_rate=0.02,
    ent_coef=0.0,
)


def chances(policy):
    return jax.nn.softmax(forward(policy, CUES).actor.location)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A saved policy, tuned with fixed betas of 0.5 and 2, and with two that adapt."""
    random_policy(BANDIT).save(path := tmp_path_factory.mktemp("policies") / "reference.npz")
    config = BANDIT.replace(reward=KLPenalty(load_policy(path)))
    hparams = {
        "reward.beta": jnp.array([0.5, 2, 0.1, 20]),
        "reward.desired_kl": jnp.array([jnp.inf, jnp.inf, 0.05, 0.05]),
    }
    state, metrics = jax.jit(jax.vmap(make_train(config)))(keys(4), hparams)
    return load_policy(path), [make_trainer(config).policy(pick(state, i)) for i in (0, 1)], metrics


@pytest.mark.slow
def test_the_best_policy_is_the_reference_times_exp_of_reward_over_beta(tuned):
    reference, policies, metrics = tuned
    for index, beta in enumerate((0.5, 2)):
        best = chances(reference) * np.exp(np.eye(2) / beta)
        best /= best.sum(1, keepdims=True)
        assert_close(chances(policies[index]), best, atol=0.015)
        kl = (best * np.log(best / chances(reference))).sum(1).mean()
        assert metrics["kl"][index, -1] == pytest.approx(float(kl), rel=0.15)
        assert (metrics["beta"][index] == beta).all()
    assert abs(metrics["kl"][:, 0]).max() < 1e-6


def test_beta_adapts_from_either_side_to_the_desired_kl(tuned):
    assert_close(tuned[2]["kl"][2:, -40:].mean(1), np.full(2, 0.05), rtol=0.2)


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce"])
@pytest.mark.devices(2)
@pytest.mark.slow
def test_a_recurrent_reference_keeps_its_own_memory_across_updates_and_devices(algorithm):
    config = tiny_config(Everything("masked"), network=GRU(size=4), learning_rate=0, num_steps=4)
    config = config.replace(reward=KLPenalty(random_policy(config)), algorithm=algorithm)
    trainer = make_sharded_trainer(config, *[min(jax.device_count(), 2)] * 2)
    assert abs(jax.jit(trainer.train)(keys(1)).metrics["kl"]).max() < 1e-6


def test_a_policy_without_a_critic_can_be_tuned_with_one():
    reference = random_policy(tiny_config(Target(), algorithm="reinforce", normalize_reward=False))
    state = jax.jit(make_trainer(tiny_config(Target(), reward=KLPenalty(reference))).init)(
        keys(1)[0]
    )
    assert_same_bits(state.params["actor"], reference.params["actor"])
    assert state.params["critic"]


@pytest.mark.slow
def test_only_learning_moves_the_policy_from_the_reference():
    config = tiny_config(Probe(), normalize_obs=True, learning_rate=0)
    config = config.replace(reward=KLPenalty(random_policy(config)))
    assert abs(jax.jit(make_train(config))(keys(1)[0]).metrics["kl"]).max() < 1e-7


@pytest.mark.parametrize("normalize_reward", [True, False])
def test_the_critic_is_kept_only_if_its_scale_is(normalize_reward):
    stage = KLPenalty(random_policy(BANDIT))
    trainer = make_trainer(BANDIT.replace(reward=stage, normalize_reward=normalize_reward))
    values = [
        x.value(CUES[0])
        for x in (stage.reference, trainer.policy(jax.jit(trainer.init)(keys(1)[0])))
    ]
    assert np.array_equal(*values) == normalize_reward


def test_what_makes_no_sense_is_refused():
    stage = KLPenalty(random_policy(BANDIT))
    with pytest.raises(ValueError, match="reference has the spaces"):
        make_train(tiny_config(Target(), reward=stage))
    with pytest.raises(ValueError, match="Q-learning"):
        make_train(tiny_config(Probe(), reward=stage, algorithm="q_learning"))
    with pytest.raises(ValueError, match=r"reward\.beta=-1 is out of range"):
        KLPenalty(stage.reference, beta=-1)
    with pytest.raises(ValueError, match=r"a stage from purejaxppo\.rewards"):
        BANDIT.replace(reward=stage.reference)


@pytest.mark.slow
def test_a_run_resumes_with_its_stage_and_is_recorded_without_it(tmp_path, capsys):
    stage = KLPenalty(random_policy(BANDIT), desired_kl=0.01)
    config = BANDIT.replace(reward=stage, total_timesteps=1536)
    run = runs.train(config, tmp_path / "run", checkpoint_seconds=0)
    unbroken, resume = runs.load(run, config=config)[1], partial(runs.resume, run)
    (run / "checkpoints/3").rename(tmp_path / "gone")
    with pytest.raises(ValueError, match=r"reward=KLPenalty#\w+ by name only"):
        resume(config={"env": config.env})
    with pytest.raises(ValueError, match=r"reward\.desired_kl is None, but was 0\.01"):
        resume(config=config.replace(reward=KLPenalty(stage.reference)))
    assert_same_bits(runs.load(resume(config=config), config=config)[1], unbroken)
    assert runs.read_metrics(run)["beta"].shape == (1, 3)
    other = KLPenalty(jax.tree.map(lambda x: 2 * x, stage.reference), desired_kl=0.01)
    with pytest.raises(ValueError, match="other data or weights"):
        resume(config=config.replace(reward=other))

    main(["record", str(run), "--env", config.env, "--episodes", "7", "--max-steps", "9"])
    played = load_demonstrations(capsys.readouterr().out.strip())
    policy = make_trainer(config).policy(pick(unbroken, 0))
    assert played.obs.shape == (7, 2, 3)
    assert_same_bits(played.actions, policy.act(played.obs[:, :-1]))
