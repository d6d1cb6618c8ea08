import subprocess
import sys

import pytest

from purejaxppo.util.extras import imported_when_used


def test_a_module_is_imported_at_its_first_use(tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    with imported_when_used("heavy", "sys"):
        import sys as already_there

        import heavy
    assert already_there is sys
    assert "heavy" not in sys.modules
    assert heavy.answer == sys.modules.pop("heavy").answer == 42


def test_a_use_during_the_import_gets_the_real_module(tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    with imported_when_used("eager"):
        from eager import answer
    assert answer == sys.modules.pop("eager").answer == 42


@pytest.mark.slow
def test_discrete_actions_on_gymnax_import_nothing_heavy():
    script = """
import sys, jax
from purejaxppo import Config, make_train
jax.eval_shape(make_train(Config(env="CartPole-v1")), jax.random.key(0))
print({"distrax", "matplotlib.pyplot", "seaborn"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
