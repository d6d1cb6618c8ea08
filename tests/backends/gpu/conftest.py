import os

import jax
import pytest

from purejaxppo.backends.gpu import launch as launching
from purejaxppo.backends.gpu import steps
from purejaxppo.backends.gpu.steps import check_on_card
from tests.backends.gpu.interpreter import interpreted


@pytest.fixture
def triton():
    """The suite passes without the extra, but CI's step for it must not pass by skipping."""
    if reason := launching.why_unavailable():
        (pytest.fail if os.environ.get("NEEDS_TRITON") else pytest.skip)(reason)


@pytest.fixture
def launch(triton):
    """It runs the kernel on a card if there is one, and otherwise in the interpreter."""
    return launching.launch if launching.card() else interpreted


@pytest.fixture
def card(launch, monkeypatch):
    """With no card, the CPU is lowered for as one, and the interpreter runs the kernel."""
    check_on_card.cache_clear()
    steps.say_why_not.cache_clear()
    if not launching.card():
        monkeypatch.setattr(launching, "launch", launch)
        monkeypatch.setattr(launching, "card", lambda: jax.devices()[0])
        monkeypatch.setattr(steps, "PLATFORM", "cpu")
