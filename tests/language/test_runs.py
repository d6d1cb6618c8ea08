import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from purejaxppo import language
from purejaxppo.cli import main
from purejaxppo.language.runs.folder import prompts_file, read_checkpoint, read_metrics, read_record
from tests.language.tiny import counts_good, edit_config
from tests.processes import ends, wait_for

CONFIG = language.Config(
    prompts=["The film was", "It"], response_length=4, batch_size=8, total_episodes=48, kl_target=1
)
RESULTS = ("metrics.csv", "samples.jsonl", "model/model.safetensors")
ROOT = Path(__file__).parents[2]


def results(run):
    return [(run / name).read_bytes() for name in RESULTS]


def failing_at(call, failure):
    calls = []

    def reward(prompts, responses):
        calls.append(None)
        return failure() if len(calls) == call else counts_good(prompts, responses)

    return language.text_reward(reward)


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    return run, language.tune(CONFIG, model, failing_at(0, None), run, progress=False)


@pytest.mark.slow
def test_a_run_gives_what_the_jitted_function_gives(model, whole):
    train = jax.jit(language.make_train(CONFIG))
    out = train(jax.random.key(0), model, language.text_reward(counts_good))
    np.testing.assert_allclose(read_metrics(whole[0])["kl"], out.metrics["kl"], atol=1e-5)
    both = model.with_state(out.state), language.load(whole[0] / "model")
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), *(x.weights for x in both)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "message"),
    [(lambda: {}["x"], "raised KeyError"), (lambda: [np.nan] * 8, "gave nan for the response")],
)
def test_a_failing_reward_loses_no_update(model, whole, tmp_path, failure, message):
    reward = failing_at(4, failure)
    with pytest.raises(ValueError, match=message):
        language.tune(CONFIG, model, reward, tmp_path, progress=False)
    assert read_checkpoint(tmp_path)[0]["updates"] == 3
    language.tune(CONFIG, model, reward, tmp_path, resume=True, progress=False)
    assert results(tmp_path) == results(whole[0])


@pytest.mark.slow
def test_a_run_is_never_overwritten_or_continued_with_something_else(model, whole, classifier):
    (run, tuned), reward = whole, failing_at(0, None)
    before = results(run)
    with pytest.raises(ValueError, match="never overwritten"):
        language.tune(CONFIG, model, reward, run)
    for name, arguments in {
        "kl_coef": (CONFIG.replace(kl_coef=1), model, reward),
        "prompts": (CONFIG.replace(prompts=["It"]), model, reward),
        "model": (CONFIG, tuned, reward),
        "reward": (CONFIG, model, classifier),
    }.items():
        with pytest.raises(ValueError, match=f"started with another {name}\\."):
            language.tune(*arguments, run, resume=True)
    assert results(run) == before


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["1", "2"])
def test_a_killed_command_resumes_to_the_same_bytes(folders, tmp_path, devices):
    def start(*words):
        command = [sys.executable, "-m", "purejaxppo", *map(str, words)]
        return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)

    (tmp_path / "prompts.txt").write_text("The film was\nIt\n")
    reward, killed = ["--reward", "tests.language.tiny:counts_good"], tmp_path / "killed"
    words = ["tune", folders["gpt2"], "--prompts", tmp_path / "prompts.txt", *reward]
    words += f"--batch-size 8 --response-length 4 --total-episodes 2400 --devices {devices}".split()
    ends(start(*words, "--out", tmp_path / "whole"), 0)
    process = start(*words, "--out", killed, "--checkpoint-seconds", "0.05")
    wait_for(process, (killed / "checkpoint.npz").exists)
    process.kill()
    process.communicate()
    assert read_checkpoint(killed)[0]["updates"] < 300
    (tmp_path / "prompts.txt").unlink()
    assert "--reward tests.language" in ends(start("resume", killed), 2)
    ends(start("resume", killed, *reward), 0)
    assert results(killed) == results(tmp_path / "whole")
    scores = read_metrics(killed)["score"]
    assert scores[-20:].mean() > scores[:5].mean() + 0.5


@pytest.mark.slow
def test_a_classifier_and_a_file_of_settings_give_a_report(folders, tmp_path, capsys):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "It <b>"}')
    (tmp_path / "settings.yaml").write_text("total_episodes: 64\nkl_coef: 1e-2\nbatch_size: 4")
    words = f"tune {folders['gpt2']} --prompts {tmp_path}/prompts.jsonl --out {tmp_path}/run"
    words += f" --reward {folders['classifier']} --label POSITIVE --config {tmp_path}/settings.yaml"
    main([*words.split(), "--batch-size", "32", "--response-length", "3", "--chat"])
    np.testing.assert_allclose(read_metrics(tmp_path / "run")["kl_coef"], [0.01] * 2)
    page = Path(capsys.readouterr().out.splitlines()[-1]).read_text()
    assert "It &lt;b&gt;" in page
    assert "<b>" not in page


@pytest.mark.slow
def test_a_stored_run_of_format_1_resumes(tmp_path):
    stored = shutil.copytree(ROOT / "tests/data/format-1-tune", tmp_path / "stored")
    model, before = language.load(stored / "model"), read_metrics(stored / "run")
    settings = read_record(stored / "run")["settings"]
    config = language.Config(prompts=stored / "run/prompts.jsonl", **settings)
    language.tune(config, model, failing_at(0, None), stored / "run", resume=True, progress=False)
    after, expected = read_metrics(stored / "run"), np.loadtxt(stored / "expected-kl.txt")
    assert after["kl"][:3].tolist() == before["kl"].tolist()
    np.testing.assert_allclose(after["kl"], expected, atol=1e-4)


@pytest.mark.slow
def test_a_half_created_run_starts_again_and_another_architecture_is_refused(folders, tmp_path):
    source, run = shutil.copytree(folders["gpt2"], tmp_path / "model"), tmp_path / "run"
    run.mkdir()
    (run / "prompts.jsonl").write_bytes(prompts_file(CONFIG))
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        language.tune(CONFIG, language.load(source), failing_at(1, lambda: 1 / 0), run, resume=True)
    edit_config(source, activation_function="relu")
    with pytest.raises(ValueError, match="another model"):
        language.tune(CONFIG, language.load(source), failing_at(0, None), run, resume=True)
