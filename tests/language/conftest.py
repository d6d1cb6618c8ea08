import pytest

from purejaxppo import language
from tests.language.tiny import write_classifier, write_model


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    found = {name: write_model(root / name, name) for name in ("gpt2", "llama", "qwen2")}
    return found | {"classifier": write_classifier(root / "classifier")}


@pytest.fixture(scope="session")
def model(folders):
    return language.load(folders["gpt2"])


@pytest.fixture(scope="session")
def classifier(folders):
    return language.load_classifier(folders["classifier"], "POSITIVE")
