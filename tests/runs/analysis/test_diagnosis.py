"""Real runs, healthy and broken on purpose. They share one compile, as a sweep."""

import jax
import numpy as np
import pytest

from purejaxppo import Config, make_train, preset, runs
from purejaxppo.cli import main
from purejaxppo.config.records import to_record
from purejaxppo.runs.analysis.diagnosis import find_faults, summary
from tests.helpers import keys
from tests.runs.outputs.test_reporting import write_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]

CONFIG = Config(env="CartPole-v1", total_timesteps=120_000)
METADATA = to_record(CONFIG) | {"action_space": {"continuous": False, "size": 2}}
HEALTHY = 4
BROKEN = {
    "hasty": {"learning_rate": 0.1},
    "wild": {"learning_rate": 3.0},
    "frozen": {"learning_rate": 0.0},
    "timid": {"learning_rate": 1e-4},
    "random": {"ent_coef": 50.0},
    "unclipped": {"clip_eps": 1e6},
    "pinched": {"clip_eps": 1e-4},
    "not finite": {"vf_coef": np.nan},
}


@pytest.fixture(scope="module")
def metrics(optimised):
    changes = [*[{}] * HEALTHY, *BROKEN.values(), *[{"vf_coef": 0.0}] * 4]
    hparams = {
        name: np.float32([own.get(name, getattr(CONFIG, name)) for own in changes])
        for name in ("learning_rate", "ent_coef", "clip_eps", "vf_coef")
    }
    found = jax.jit(jax.vmap(make_train(CONFIG)))(keys(len(changes), 11), hparams).metrics
    return {**jax.tree.map(np.array, found), "update": np.indices(found["entropy"].shape)[1]}


def of(metrics, seeds):
    return {name: values[seeds] for name, values in metrics.items()}


def broken(metrics, name):
    return of(metrics, [HEALTHY + list(BROKEN).index(name)])


def test_healthy_runs_are_quiet_though_their_kl_fades(metrics):
    healthy = of(metrics, np.arange(HEALTHY))
    assert (np.median(healthy["approx_kl"][:, -5:], axis=1) < 0.001).all()
    assert summary(find_faults(healthy, METADATA), CONFIG.num_updates) == ["No faults found."]


@pytest.mark.parametrize(
    ("name", "problem", "remedy"),
    [
        ("hasty", "approx_kl stays above", "Cut learning_rate"),
        ("wild", "entropy has collapsed", "lower learning_rate"),
        ("wild", "value_loss has exploded", "lower learning_rate"),
        ("frozen", "clip_fraction stays near 0", "Raise learning_rate"),
        ("frozen", "episode_return shows no clear rise", "check the reward"),
        ("timid", "clip_fraction stays near 0", "Raise learning_rate"),
        ("random", "entropy never falls", "Lower ent_coef"),
        ("unclipped", "clip_fraction stays near 0", "Lower clip_eps"),
        ("pinched", "clip_fraction stays above", "raise clip_eps"),
        ("not finite", "skipped_steps counts", "NaN"),
    ],
)
def test_each_fault_is_found_with_its_remedy(metrics, name, problem, remedy):
    findings = find_faults(broken(metrics, name), METADATA)
    assert [remedy in x.remedy for x in findings if x.problem.startswith(problem)] == [True]


def test_an_untrained_critic_is_found_where_it_is_worse_than_a_constant(metrics):
    idle = of(metrics, slice(HEALTHY + len(BROKEN), None))
    blamed = {
        x.seed for x in find_faults(idle, METADATA) if x.remedy.startswith("Train the critic")
    }
    worse = np.flatnonzero(np.median(idle["explained_variance"], axis=1) < -0.1)
    assert worse.size
    assert blamed >= set(worse.tolist())


def test_a_rate_that_is_too_high_is_never_told_to_rise(metrics):
    assert not any(
        "Raise learning" in x.remedy for x in find_faults(broken(metrics, "wild"), METADATA)
    )


def test_a_fault_names_its_seed_and_the_update_where_it_began(metrics):
    spliced = of(metrics, [0, 1, 2])
    spliced["approx_kl"][1:, 30:] = 0.08
    spliced["episode_return"][0, 10:] = np.where(np.arange(10, 58) < 40, 500, 30)
    findings = find_faults(spliced, METADATA)
    assert [(x.seed, x.metric) for x in findings] == [
        (0, "episode_return"),
        (1, "approx_kl"),
        (2, "approx_kl"),
    ]
    assert findings[0].update == 40
    assert summary(findings, 58)[1].startswith("seed 1, from update 30: approx_kl")
    assert summary(findings, 58)[1].endswith("Likewise seed 2 from update 30.")


def test_quick_swings_are_found(metrics):
    swinging = of(metrics, [0])
    swinging["episode_return"][0, 20:] = np.where(np.arange(38) % 8 < 4, 500, 100)
    assert [x.problem[:21] for x in find_faults(swinging, METADATA)] == ["episode_return swings"]


@pytest.mark.parametrize("returns", [[-1200, -900, -600, -350, -200, -180, -170], range(1, 6)])
def test_a_steep_rise_over_few_episodes_is_no_noise(metrics, returns):
    sparse = of(metrics, [0])
    sparse["episodes"][:] = 0
    ends = 8 * np.arange(len(returns))
    sparse["episodes"][0, ends], sparse["episode_return"][0, ends] = 256, returns
    assert not find_faults(sparse, METADATA)


def test_one_good_curve_is_pointed_out(metrics):
    seeds = of(metrics, [0, 1])
    seeds["episode_return"][1] = np.linspace(20, 60, CONFIG.num_updates)
    (finding,) = find_faults(seeds, METADATA)
    assert (finding.seed, "best seed" in finding.problem) == (1, True)


@pytest.mark.parametrize(("kl", "fault"), [(0.05, None), (0.1, "too far"), (0, "line search")])
def test_a_kl_is_judged_by_the_one_that_was_asked_for(kl, fault):
    flat = {"update": np.arange(40)[None], "episode_return": np.ones((1, 40))}
    found = find_faults(
        flat | {"approx_kl": np.full((1, 40), kl)}, METADATA | {"algorithm.max_kl": 0.04}
    )
    problems = [x.problem for x in found if x.metric == "approx_kl"]
    assert [fault in problem for problem in problems] == ([True] if fault else [])


def test_metrics_that_an_algorithm_lacks_are_skipped(metrics):
    frozen = broken(metrics, "frozen")
    for name in ("clip_fraction", "value_loss", "explained_variance", "approx_kl"):
        frozen[name] *= np.nan
    del frozen["entropy"]
    assert [finding.metric for finding in find_faults(frozen, METADATA)] == ["episode_return"]


def test_a_short_run_is_not_judged(metrics):
    short = {name: values[:, :4] for name, values in broken(metrics, "frozen").items()}
    assert summary(find_faults(short, METADATA), 4) == [
        "Trends need 10 updates to judge, and this run has 4."
    ]


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_a_preset_is_quiet_until_a_fault_is_planted(name):
    config = preset(name)
    changes = [{}, {}, {"learning_rate": 1e-4}, {"learning_rate": 0.03}, {"vf_coef": 0.0}]
    configs = [config.replace(**change) for change in changes]
    hparams = {
        x: np.float32([getattr(y, x) for y in configs]) for x in ("learning_rate", "vf_coef")
    }
    found = jax.jit(jax.vmap(make_train(config)))(keys(5, 12), hparams).metrics
    found = {**jax.tree.map(np.array, found), "update": np.indices(found["entropy"].shape)[1]}
    space = {"action_space": {"continuous": name == "Pendulum-v1", "size": 1}}
    remedies = [
        " ".join(x.remedy for x in find_faults(of(found, [index]), to_record(own) | space))
        for index, own in enumerate(configs)
    ]
    assert remedies[:2] == ["", ""]
    assert "Raise learning_rate" in remedies[2]
    assert "Cut learning_rate" in remedies[3]
    assert "Raise vf_coef" in remedies[4]


def test_certainty_is_a_fault_only_before_the_task_is_learned(metrics):
    seeds = of(metrics, [0, 0])
    seeds["entropy"][0, 25:] = seeds["entropy"][1, 3:] = 0.01
    assert [(x.seed, x.metric) for x in find_faults(seeds, METADATA)] == [(1, "entropy")]


@pytest.mark.parametrize(
    ("other", "count"),
    [({}, 1), ({"extensions": "own object: mine"}, 0), ({"schedules.vf_coef": "own object: f"}, 0)],
)
def test_a_critic_is_idle_only_if_nothing_else_may_train_it(other, count, metrics):
    idle = {**METADATA, "algorithm": "ppo", "vf_coef": 0, "extra_critic_steps": 0}
    assert len(find_faults(of(metrics, [0]), idle | other)) == count


def test_many_seeds_make_a_short_line(metrics):
    many = of(metrics, [0] * 1000)
    many["spikes"][:, 7] = 2
    (line,) = summary(find_faults(many, METADATA), 58)
    assert line.startswith("seed 0, from update 7: spikes counts 2 ")
    assert line.endswith("seed 3 from update 7, and 996 more seeds.")


def test_missing_metrics_are_never_called_healthy(tmp_path, capsys):
    run = tmp_path / "run"
    write_run(run, [100], updates=20)
    table = run / "metrics.csv"
    table.write_text(table.read_text().replace(",0.5\n", ",0.005\n"))
    main(["diagnose", str(run)])
    assert "only 20 of 40 updates" in capsys.readouterr().out
    (run / "checkpoints/40").mkdir(parents=True)
    assert "cut short, at 20 of 40" in runs.diagnose(run)[0].problem
    table.unlink()
    assert "metrics.csv is missing" in runs.diagnose(run)[0].problem


def test_a_local_optimum_is_found_in_breakout():
    """With little entropy it learns to break a few bricks, and then always misses the ball."""
    settings = {"num_envs": 32, "num_steps": 64, "update_epochs": 2, "activation": "relu"}
    settings |= {"learning_rate": 0.003, "gae_lambda": 0.7, "gamma": 0.95, "ent_coef": 0.005}
    config = Config(env="Breakout-MinAtar", total_timesteps=600_000, **settings)
    found = jax.jit(jax.vmap(make_train(config)))(keys(2)).metrics
    found = {**jax.tree.map(np.array, found), "update": np.indices(found["entropy"].shape)[1]}

    def stuck(limit):
        findings = find_faults(found, METADATA | to_record(config) | {"recorded_time_limit": limit})
        return [x.seed for x in findings if "local optimum" in x.problem]

    assert stuck(1000) == [0, 1]
    assert stuck(100) == []  # there they would last for most of the episode


def test_swings_of_environments_in_step_call_for_staggering(metrics):
    swinging = of(metrics, [0])
    swinging["episode_return"][0] = np.repeat([20, 200, 500, 500, 500, 100], 10)[:58]
    assert "stagger" not in find_faults(swinging, METADATA)[0].remedy
    swinging["episodes"][0] = CONFIG.num_envs * (np.arange(58) % 4 == 3)
    swinging["episode_return"][0, 40:] = 100
    assert "stagger_resets" in find_faults(swinging, METADATA)[0].remedy
