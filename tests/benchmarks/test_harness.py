import json
import sys

import pytest

from benchmarks import harness


def test_calls_are_timed_alternately_and_the_median_counts(monkeypatch):
    clock, costs, order = [0.0], iter([9, 1, 2, 1, 3, 1]), []
    monkeypatch.setattr(harness.time, "perf_counter", lambda: clock[0])

    def call(name):
        clock[0] += next(costs)
        order.append(name)
        return len(order)

    timings = harness.time_alternately({"a": lambda: call("a"), "b": lambda: call("b")}, 3)
    assert "".join(order) == "ababab"
    assert timings["a"] == ([9, 2, 3], 5)
    assert timings["a"].median == 3


def test_a_command_adds_its_rows_to_the_file_and_refuses_unknown_names(tmp_path, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["speed", *arguments, "--out", str(out)])
        harness.run("speed", {"lengths": experiment})

    out = tmp_path / "results.json"
    cases = {"one": 1, "two": 2}
    experiment = harness.Experiment("Case", cases, lambda n, options: {"n": n * options.length})
    run()
    run("lengths", "--cases", "two", "--length", "0.25")
    rows = json.loads(out.read_text())["speed lengths"]
    assert [(x["n"], x["source"]["flags"]) for x in rows.values()] == [
        (1, ""),
        (0.5, " --length 0.25"),
    ]
    with pytest.raises(SystemExit, match="must be one of: 'one', 'two'"):
        run("--cases", "three")
