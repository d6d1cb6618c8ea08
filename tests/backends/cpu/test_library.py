"""Building and loading, with a stand-in compiler that copies the real library."""

import pytest

from purejaxppo.backends.cpu import library
from purejaxppo.backends.cpu.library import KernelUnavailableError

pytestmark = pytest.mark.usefixtures("kernel_is_built")


@pytest.fixture
def compiler_log(tmp_path, monkeypatch):
    log, script = tmp_path / "log", tmp_path / "compiler"
    script.write_text(
        f'#!/bin/sh\necho >> "{log}"\nfor last; do :; done\ncp "{library.cached_path()}" "$last"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return log


def test_it_is_built_once_and_leaves_nothing_else(compiler_log):
    library._load()
    compiler_log.unlink()
    assert library._load().purejaxppo_supports(b"baseline")
    assert not compiler_log.exists()
    assert {path.suffix for path in library.cached_path().parent.iterdir()} == {".so", ".sha256"}


@pytest.mark.parametrize("kept_bytes", [0, 100, 5000])
def test_a_damaged_library_is_rebuilt(compiler_log, kept_bytes):
    library.build(library.cached_path())
    whole = library.cached_path().read_bytes()
    library.cached_path().write_bytes(whole[:kept_bytes])
    assert library._load().purejaxppo_supports(b"baseline")
    assert library.cached_path().read_bytes() == whole


def test_it_loads_without_a_usable_cache(compiler_log, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert library._load().purejaxppo_supports(b"baseline")


def test_each_jaxlib_has_its_own(monkeypatch):
    before = library.cached_path()
    monkeypatch.setattr("jaxlib.__version__", "9.9")
    assert library.cached_path() != before


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("no-such-compiler", "no-such-compiler, was not found"),
        ("false", "could not compile it.*exit status 1"),
        ("sh -c 'echo fatal error: no space >&2; exit 1'", "fatal error: no space"),
        ("'unclosed", "CXX.*No closing quotation"),
    ],
)
def test_a_failure_gives_its_reason(compiler_log, monkeypatch, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(KernelUnavailableError, match=message):
        library._load()
