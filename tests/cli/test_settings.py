"""Flags and config files, as `--dry-run` resolves them."""

import json
import re

import pytest

from purejaxppo import GRU, AdaptiveKL, Config, Range
from purejaxppo.cli import main
from purejaxppo.cli.parser import parse
from purejaxppo.cli.settings import configured, sweep_request, train_request
from purejaxppo.config.fields import FIELDS
from purejaxppo.config.records import to_record

FILES = {
    "a.json": """{"ENV_NAME": "e", "LR": 3e-4, "total_timesteps": 1e6, "anneal_lr": false,
        "hidden_sizes": [8, 4], "max_grad_norm": "inf", "env_params": {"tau": 1e-2}, "seeds": 3,
        "network": "gru", "network.size": 5}""",
    "a.toml": """env = "e"\nlearning-rate = 3e-4\ntotal_timesteps = 1_000_000\nanneal_lr = false
        hidden_sizes = [8, 4]\nmax_grad_norm = inf\nenv_params.tau = 1e-2\nseeds = 3
        [network]\nname = "gru"\nsize = 5""",
    "a.YML": """env: e\nLearning-Rate: "3e-4"\ntotal_timesteps: 1e6\nanneal_lr: no
hidden_sizes: 8, 4\nmax_grad_norm: .inf\nenv_params: {tau: 1e-2}\nseeds: 3
network: {Name: GRU, size: 5}""",
}
EXPECTED = Config(
    env="e",
    learning_rate=3e-4,
    total_timesteps=10**6,
    anneal_lr=False,
    hidden_sizes=(8, 4),
    max_grad_norm=float("inf"),
    env_params={"tau": 0.01},
    network=GRU(size=5),
)


@pytest.fixture(autouse=True)
def in_a_folder_of_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)


def resolved(line, command="train"):
    flags = parse([command, "--no-preset", *line.split()])
    del flags["command"]
    read = train_request if command == "train" else sweep_request
    request = read(flags, flags.pop("config", None))
    with configured(request) as config:
        return config, request.options


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_says_the_same(name, encoding, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding, newline="\r\n")
    assert resolved(f"--config {name}") == (EXPECTED, {"seeds": 3})


def test_yaml_has_no_traps_and_quoted_arguments_stay_text(tmp_path):
    (tmp_path / "b.yaml").write_text(
        "env: e\nseed: 010\nnetwork: {size: 9}\n"
        "env_kwargs: {mode: 'on', id: '007', N: '1e3', b: on}"
    )
    config, options = resolved("--config b.yaml --network gru")
    assert config.env_kwargs == {"mode": "on", "id": "007", "N": 1000, "b": True}
    assert (config.network.size, options["seed"]) == (9, 10)


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--learning-rate 0.5 --env f", {"learning_rate": 0.5, "env": "f"}),
        ("--learning_rate=0.001", {"learning_rate": 0.001}),  # the default, but still a flag
        ("--anneal-lr --no-normalize-reward", {"anneal_lr": True, "normalize_reward": False}),
        ("--anneal-lr Pong", {"anneal_lr": True, "env": "Pong"}),
        ("--randomize Pong --no_layer_norm", {"randomize": True, "env": "Pong"}),
        ('--randomize {"g":[1,2]}', {"randomize": {"g": Range(1, 2)}}),
        ("--anneal-lr True --normalize-reward 0", {"anneal_lr": True, "normalize_reward": False}),
        ("--hidden-sizes 3 2 --target-kl 1e-2", {"hidden_sizes": (3, 2), "target_kl": 0.01}),
        ("--hidden-sizes [3,2] --target-kl none", {"hidden_sizes": (3, 2)}),
        ("--hidden-sizes", {"hidden_sizes": ()}),
        ("--env-params.max-speed -2", {"env_params": {"tau": 0.01, "max_speed": -2}}),
        (
            '--env-params {"tau":2} --env-kwargs.a b',
            {"env_params": {"tau": 2}, "env_kwargs": {"a": "b"}},
        ),
        ("--env-params.M 3", {"env_params": {"tau": 0.01, "M": 3}}),
        ("--env-params none", {"env_params": None}),
        ("--network.size 7", {"network": GRU(size=7)}),
        ("--network mlp", {"network": "mlp"}),
    ],
)
def test_flags_beat_the_file(flags, changes):
    assert resolved(f"--config a.toml {flags}")[0] == EXPECTED.replace(**changes)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("b.json", '{"gamma": 0.9, "gamma": 0.8}', "'gamma' is set twice"),
        ("b.toml", "gamma = 0.9\ngamma = 0.8", "set twice.*gamma"),
        ("b.yaml", "gamma: 0.9\ngamma: 0.8", "'gamma' is set twice"),
        ("b.yaml", "lr: 0.9\nlearning_rate: 0.8", "both set learning_rate"),
        ("b.yaml", "learning-rate: 0.9\nlearning_rate: 0.8", "'learning_rate' is set twice"),
        ("b.yaml", "seed: 1\nSEED: 2", "'seed' is set twice"),
        ("b.yaml", "env_params.g: 1\nEnv-Params: {g: 2}", "'env_params.g' is set twice"),
        ("b.yaml", "gama: 0.9", "Did you mean 'gamma'"),
        ("b.yaml", "env: e\ngamma: 0,9", "gamma='0,9'"),
        ("b.yaml", "env: e\nhidden_sizes: 1,024", "hidden_sizes='1,024'"),
        ("b.yaml", "env: e\nnum_envs: 1:30", "num_envs='1:30'"),
        ("b.yaml", "env: e\nseeds: 0", " seeds=0"),
        ("b.yaml", "env: e\nenv_params: 3", "env_params=3"),
        ("b.yaml", "- env", "must hold keys and values"),
        ("b.yaml", "env: !!python/name:os.getcwd", "tag.*not allowed"),
        ("b.json", "{env}", "line 1"),
        ("b.json", '{"env": "own object: Mine"}', "env is recorded by name only"),
        ("b.ini", "", "must end in one of .json, .toml, .yaml"),
        ("b.toml", "#" * 1_000_001, "over 1 MB"),
        ("b.json", "[" * 100_000, "nested"),
        ("b.toml", "a." * 100_000 + "a = 1", "nested"),
        ("b.yaml", "env_kwargs: &a {x: *a}", "nested"),
        (
            "b.yaml",
            "".join(f"k{i}: &k{i} [{f'*k{i - 1},' * 9 * (i > 0)}]\n" for i in range(12)),
            "nested",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_gets_one_line_that_names_it(name, contents, message, tmp_path, capsys):
    (tmp_path / name).write_text(contents)
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--config", name])
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(f"{name}:.*{message}", line)


def test_a_dry_run_prints_only_a_config_that_reads_back(capsys, tmp_path):
    main(["train", "cartpole-V1", "--config", "a.json", "--dry-run", "--no-preset"])
    printed = capsys.readouterr().out
    assert set(json.loads(printed, parse_constant=pytest.fail)) == {*FIELDS, "network.size"}
    assert {path.name for path in tmp_path.iterdir()} == set(FILES)
    (tmp_path / "b.json").write_text(printed)
    assert resolved("--config b.json")[0] == EXPECTED.replace(env="CartPole-v1")


def test_a_sweeps_space_comes_from_a_file_and_from_flags(tmp_path):
    (tmp_path / "s.toml").write_text(
        """env = "e"\ntrials = 5\n[vary]\nLR = "log:1e-4:1e-2"\ngamma = [0.9, 1]\nvf_coef = [1, 2]
        env_params.g = "-1:1"\nnetwork.size = ["8", 16]"""
    )
    line = "--vf-coef 1 --vary gamma=0.5 --vary hidden-sizes=[8],[8,4] --vary target_kl=none,1e-2"
    space = {
        "learning_rate": Range(1e-4, 1e-2, log=True),
        "gamma": [0.5],
        "env_params.g": Range(-1, 1),
        "network.size": [8, 16],
        "hidden_sizes": [[8], [8, 4]],
        "target_kl": [None, 0.01],
    }
    options = {"trials": 5, "greedy": False, "space": space}
    found = resolved(f"--config s.toml --sampled {line}", "sweep")
    assert found == (Config(env="e", vf_coef=1), options)
    with pytest.raises(ValueError, match="for purejaxppo sweep"):
        resolved("--config s.toml")


SCHEDULED = {
    "b.toml": """env = "e"\nlog_info = ["a b", "c:sum"]\neval_every = 5\n[schedules]
        ent-coef = "Linear"\nlearning_rate = { name = "adaptive", desired_kl = 0.02 }""",
    "b.yaml": """env: e\nlog_info: a b, c:sum\neval_every: 5\nschedules:
  ENT_COEF: linear\n  learning_rate: adaptive\n  learning_rate.desired_kl: 2e-2""",
}


@pytest.mark.parametrize("name", SCHEDULED)
def test_schedules_come_from_files_and_flags_and_survive_a_record(name, tmp_path):
    schedules = {"ent_coef": "linear", "learning_rate": AdaptiveKL(desired_kl=0.02)}
    expected = Config(env="e", schedules=schedules, log_info=["a b", "c:sum"], eval_every=5)
    (tmp_path / name).write_text(SCHEDULED[name])
    (tmp_path / "stored.json").write_text(json.dumps(to_record(expected)))
    for file in (name, "stored.json"):
        assert resolved(f"--config {file}")[0] == expected
        flags = "--schedules.ent-coef none --schedules.learning-rate cosine --log-info x y"
        changed = resolved(f"--config {file} {flags}")[0]
        assert (changed.schedules, changed.log_info) == ({"learning_rate": "cosine"}, ("x", "y"))
        assert resolved(f"--config {file} --schedules none")[0].schedules is None
    flags = "--schedules.ent_coef=linear --schedules.learning-rate.desired-kl 0.02"
    with pytest.raises(ValueError, match="to be 'adaptive'"):
        resolved(f"--env e {flags}")
    assert resolved(f"--env e {flags} --schedules.learning-rate adaptive")[0].schedules == schedules


def test_a_stored_config_imports_no_extension(tmp_path):
    record = to_record(Config(env="e")) | {"extensions": ["this:s"]}
    (tmp_path / "stored.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match="can't name code"):
        resolved("--config stored.json")
