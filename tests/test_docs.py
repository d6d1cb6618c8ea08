import dataclasses
import doctest
import inspect
import re
from pathlib import Path

import pytest

import purejaxppo
from purejaxppo import Config, language, rewards, runs
from purejaxppo.language.config import SETTINGS
from tests.language.tiny import write_classifier, write_model
from tools import reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (purejaxppo, runs, rewards, language)
    for name in package.__all__
}


def python_code(page):
    if page.suffix == ".py":
        return page.read_text()
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name != "tutorial.md"))
        for page in PAGES + EXAMPLES
        if python_code(page)
    ],
)
def test_the_examples_run(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.sub(r"(?i)(total_timesteps(=|\": ))[\d_e]+", r"\g<1>8192", python_code(page))
    code = re.sub(r"\bsteps=\d+", "steps=5", code)
    exec(code, {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed)
    assert "nan" not in printed


def test_the_config_page_lists_every_field_with_its_default():
    rows = re.findall(
        r"^\| `(\w+)` \| (?:`(.*?)` )?\|", (ROOT / "docs/config.md").read_text(), re.M
    )
    assert dict(rows) == {
        field.name: "" if field.default is dataclasses.MISSING else repr(field.default)
        for field in dataclasses.fields(Config)
    }


def test_the_language_page_lists_every_setting_with_its_default():
    page = (ROOT / "docs/language.md").read_text().partition("## Settings")[2]
    assert re.findall(r"^\| `(\w+)`(\*?) \| `(\S*)` \|", page, re.M) == [
        (name, "*" if field.metadata["traced"] else "", repr(field.default))
        for name, field in SETTINGS.items()
    ]


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
            assert anchor in ("", *anchors), f"{page.name} links to {target}#{anchor}"


def test_the_tutorial_quotes_the_source_as_it_is():
    page = (ROOT / "docs/tutorial.md").read_text()
    quotes = re.findall(r'```py title="(.*?)"\n(.*?)```', page, re.DOTALL)
    assert len(quotes) == page.count("title=")
    for file, quoted in quotes:
        source = [line.strip() for line in (ROOT / file).read_text().splitlines()]
        assert [line for line in source if line in quoted.splitlines()] == quoted.splitlines()


def test_the_source_names_only_pages_that_exist():
    for file in ROOT.glob("purejaxppo/**/*.py"):
        for page in re.findall(r"docs/[\w-]+\.md", file.read_text()):
            assert (ROOT / page).exists(), f"{file} names {page}"


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^### (.*)", reference.PAGE.read_text(), re.M)
    assert sorted(f"purejaxppo.{name}" for name in listed) == sorted(PUBLIC)


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), "Run python -m tools.reference."


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_explains_its_arguments_and_has_an_example(name):
    text = inspect.getdoc(PUBLIC[name])
    assert re.fullmatch(r"[A-Z].*\.", text.splitlines()[0])
    assert ">>> " in text
    if inspect.isfunction(PUBLIC[name]):
        explained = re.findall(r"^    \**(\w+): ", text, re.M)
        assert explained == list(inspect.signature(PUBLIC[name]).parameters)
        returns = inspect.signature(PUBLIC[name]).return_annotation not in (None, "None")
        assert ("Returns:" in text) == returns


@pytest.mark.slow
def test_the_docstrings_examples_give_what_they_show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "models/small")
    write_classifier(tmp_path / "models/sentiment")
    assumed = {}
    exec(re.search(r"```py\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)[1], assumed)
    runner = doctest.DocTestRunner(verbose=False)
    for name, value in PUBLIC.items():
        runner.run(doctest.DocTestParser().get_doctest(value.__doc__, assumed, name, None, 0))
    assert not runner.failures
    assert runner.tries >= len(PUBLIC)
