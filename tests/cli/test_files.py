"""Config files as people type them, and as the library stores them."""

import json

import pytest

from purejaxppo import Config
from purejaxppo.cli import main
from purejaxppo.cli.files import read_file
from purejaxppo.config.records import to_record
from tests.probes import Probe

FACTORY = "tests.cli.test_files:build"


def build(GridSize=3, tag="", rate=0.1, name: str | None = None, **others):
    print("built")
    return Probe()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(line, name, text):
        (tmp_path / name).write_text(text, "utf-8")
        main([*line.split(), "--config", name, "--dry-run"])
        return json.loads(capsys.readouterr().out)

    return command


def test_yaml_may_have_tabs_and_merges(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "a: &shared\t# why\n  x:\t1\t\n\t# aside\n  on: off\t# so\nb:\n  <<: *shared\n  x: 'a\tb'\n"
        "c: [64,64]\nd: 2027-01-01\ne: None"
    )
    assert read_file(tmp_path / "a.yaml") == {
        "b": {"x": "a\tb", "on": False},
        "c": [64, 64],
        "d": "2027-01-01",
        "e": None,
    }


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("a.yaml", "env: e\nhidden_sizes: [2,048]", ["comma before 048 on line 2"]),
        ("a.yaml", "env_kwargs: {a: [1,000.5]}", ["comma before 000.5"]),
        ("a.yaml", "<<: {env: e}\ngamma: 1\ngamma: 0.5", ["'gamma' is set twice"]),
        ("a.yaml", "env_kwargs: {size: 1}\nenv_kwargs.size: 2", ["'env_kwargs.size' is set twice"]),
        ("a.yaml", "base: &base {env: e}", ["Unknown config key 'base'"]),
        ("a.yaml", "%YAML 1.3\n---\nenv: e", ["can't be read"]),
        ("a.yaml", "network:\n\tsize: 3", ["line 2 is indented by a tab"]),
        ("a.json", '{"env": "e",\n// quick\n"gamma": 1}', ["no comments", "line 2: // quick"]),
        ("a.json", '{"env": "e",\n"gamma": 1,\n}', ["trailing commas", 'line 2: "gamma": 1,']),
        ("a.json", "\n", ["it is empty"]),
        ("a.toml", 'env = "e"\ngamma =\xa00.9', ["Line 2 has a no-break space"]),
        ("a.yaml", "env: e\ngamma:\xa00.9\nseed: 1", ["Line 2 has a no-break space"]),
        ("a.json", '{"env": "e",\n"gamma": .9}', ['"gamma": .9']),
        (
            "a.yaml",
            "NUM_SEEDS: 2\nnum_epochs: 1\nnum_timesteps: 9\nclip_range: 1\nbatch_size: 64",
            [
                *(f"mean '{x}'" for x in ("seeds", "update_epochs", "total_timesteps", "clip_eps")),
                "Give num_minibatches",
            ],
        ),
    ],
)
def test_an_error_names_every_cause(command, capsys, name, text, parts):
    with pytest.raises(SystemExit, match="2"):
        command("train", name, text)
    message = capsys.readouterr().err
    assert [part for part in parts if part not in message] == []


def test_flags_get_hints_by_meaning(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "e", "--num-epochs", "3", "--num_seeds=2"])
    message = capsys.readouterr().err
    assert "mean '--update-epochs'" in message
    assert "mean '--seeds'" in message


def test_a_constructor_gets_the_names_and_kinds_that_it_declares(command):
    kwargs = "{gridsize: 9, TAG: '1e3', Rate: '77e1', name: 'inf', Extra: '1e-3', id: '77e1'}"
    text = f"env: {FACTORY}\nenv_kwargs: {kwargs}"
    found = command("train", "a.yaml", text)["env_kwargs"]
    assert found == {
        "GridSize": 9,
        "tag": "1e3",
        "rate": 770,
        "name": "inf",
        "Extra": 0.001,
        "id": "77e1",
    }
    plan = command("sweep --vary env_kwargs.GRIDSIZE=1,2", "a.yaml", f"env: {FACTORY}")
    assert plan["space"] == {"env_kwargs.GridSize": [1, 2]}


def test_a_stored_config_runs_code_only_if_it_is_named_again(command, capsys):
    record = to_record(Config(env=FACTORY))
    del record["precision"]  # as the first release wrote it
    for line in ("train", "sweep --vary gamma=0.9,1"):
        with pytest.raises(SystemExit, match="2"):
            command(line, "best.json", json.dumps(record))
        message = capsys.readouterr().err
        assert f"name it again: --env {FACTORY}" in message
        assert "built" not in message
    assert command(f"train --env {FACTORY}", "best.json", json.dumps(record))["env"] == FACTORY
