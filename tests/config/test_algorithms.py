import json

import jax
import pytest

from purejaxppo import A3C, TRPO, Config, NStep, Range, make_pbt, make_train, make_trainer, preset
from purejaxppo.algorithms import ppo
from purejaxppo.cli import main
from purejaxppo.config import as_config, traced_values
from purejaxppo.config.algorithms import ALGORITHMS
from purejaxppo.config.records import from_record, to_record
from tests.algorithms.test_policy_gradients import Clipped
from tests.probes import Everything

BASE = {"env": "CartPole-v1", "kernel": "xla"}


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"algorithm": "trop"}, "Did you mean 'trpo'"),
        ({"algorithm": TRPO}, r"pass TRPO\(\)"),
        ({"algorithm": print}, r"objective\(steps\)"),
        ({"algorithm": Clipped("wide")}, "algorithm.width='wide' must be"),
        ({"algorithm.max_kl": 0.1}, "a setting of algorithm='trpo', not of 'ppo'"),
        ({"algorithm": "trpo", "algorithm.maxkl": 1}, "Did you mean 'algorithm.max_kl'"),
        ({"algorithm": "trpo", "algorithm.max_kl": 0}, "algorithm.max_kl=0 is out of range"),
        ({"advantage.steps": 3}, "a setting of advantage='n_step'"),
        ({"advantage": TRPO()}, "Unknown advantage"),
        ({"algorithm": A3C(workers=5)}, "workers=5 does not divide num_envs=16.*is 4"),
        ({"algorithm": "reinforce"}, "whole episodes.*num_steps=500"),
        ({"algorithm": "reinforce", "advantage": "td"}, "needs a critic"),
        ({"algorithm": "q_learning", "extra_critic_steps": 1}, "needs a critic"),
        ({"algorithm": "q_learning", "env": "Pendulum-v1"}, "one Discrete action space.*Box"),
        ({"algorithm": "q_learning", "env": Everything("multi")}, "Discrete action space.*Tuple"),
        ({"algorithm": "trpo", "kernel": "fused"}, "second or forward-mode"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(settings, problem):
    with pytest.raises(ValueError, match=problem):
        make_trainer(BASE | settings)


def test_a_dotted_name_is_the_same_everywhere(capsys):
    config = Config(env="CartPole-v1", algorithm=TRPO(max_kl=0.02), advantage=NStep(steps=3))
    dotted = {"algorithm": "trpo", "algorithm.max_kl": 0.02, "advantage": "n_step"}
    assert as_config({"env": "CartPole-v1", "ADVANTAGE.STEPS": 3} | dotted) == config
    assert traced_values(config)["algorithm.max_kl"] == 0.02
    assert from_record(json.loads(json.dumps(to_record(config))), "") == config
    flags = "--algorithm TRPO --algorithm.max-kl 0.02 --advantage n_step --advantage.steps 3"
    main(f"train CartPole-v1 --no-preset --dry-run {flags}".split())
    assert json.loads(capsys.readouterr().out) == to_record(config)
    assert config.replace(algorithm=TRPO()).algorithm == "trpo"
    with pytest.raises(ValueError, match=r"Unknown hyperparameter 'algorithm\.cg_steps'"):
        jax.eval_shape(
            lambda key: make_train(config)(key, {"algorithm.cg_steps": 3}), jax.random.key(0)
        )


@pytest.mark.parametrize("method", ["loss", "estimate_advantages", "after_rollout"])
def test_an_objective_with_a_method_that_nothing_calls_is_refused(method):
    members = {"objective": lambda self, steps: steps.ratio, method: lambda self, *_: {}}
    own = type("Own", (), members)()
    with pytest.raises(ValueError, match=f"Own.{method} would never be called"):
        Config(env="CartPole-v1", algorithm=own)


def test_a_subclass_of_ppo_is_refused_with_what_to_write_instead():
    class Own(ppo.PPO):
        pass

    with pytest.raises(ValueError, match=r"would never be called.*objective\(steps\)"):
        Config(env="CartPole-v1", algorithm=Own)


def test_an_own_objective_is_recorded_by_name_with_its_numbers():
    record = to_record(Config(env="CartPole-v1", algorithm=Clipped(0.3)))
    assert (record["algorithm"], record["algorithm.width"]) == ("own object: Clipped", 0.3)
    assert record["algorithm.repeats"] == 1
    with pytest.raises(ValueError, match=r"algorithm=Clipped by name only"):
        from_record(record, "a run")
    assert from_record(record, "a run", {"algorithm": Clipped(0.3)}).algorithm == Clipped(0.3)


def test_minibatches_need_to_divide_only_where_they_are_used():
    config = Config(env="CartPole-v1", algorithm="a2c", num_envs=3, num_steps=5, network="gru")
    with pytest.raises(ValueError, match="num_minibatches=8 does not divide"):
        config.replace(extra_critic_steps=1)


def test_a_search_over_what_the_algorithm_ignores_is_refused(capsys):
    with pytest.raises(ValueError, match="clip_eps has no effect with algorithm='a2c'"):
        make_pbt(BASE | {"algorithm": "a2c"}, {"clip_eps": Range(0.1, 0.3)})
    with pytest.raises(SystemExit):
        main(["sweep", "CartPole-v1", "--advantage", "td", "--vary", "gae_lambda=0,1", "--dry-run"])
    assert "gae_lambda has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "programs"),
    [
        ("--algorithm trpo --vary algorithm.max_kl=log:0.01:0.1 --trials 3", 1),
        ("--algorithm a3c --num-envs 6 --vary algorithm.workers=2,3", 2),
        ("--vary algorithm=ppo,a2c --vary clip_eps=0.1,0.2", 2),
    ],
)
def test_an_algorithms_numbers_share_a_program(flags, programs, capsys):
    main(f"sweep CartPole-v1 --dry-run {flags}".split())
    assert json.loads(capsys.readouterr().out)["programs"] == programs


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_has_a_tuned_preset_and_untuned_ones_that_build(algorithm, capsys):
    main(f"train CartPole-v1 --dry-run --algorithm {algorithm}".split())
    output = capsys.readouterr()
    assert (json.loads(output.out), output.err) == (to_record(preset("CartPole-v1", algorithm)), "")
    assert json.loads(output.out)["algorithm"] == algorithm
    make_trainer(preset("Catch-bsuite", algorithm))


def test_a_preset_keeps_the_settings_of_an_object():
    assert preset("CartPole-v1", TRPO(max_kl=0.5)).algorithm == TRPO(max_kl=0.5)
    assert preset("CartPole-v1", Clipped()) == preset("CartPole-v1").replace(algorithm=Clipped())
