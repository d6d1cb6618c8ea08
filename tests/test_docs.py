import dataclasses
import re
from pathlib import Path

import pytest

from purejaxppo import Config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


EXAMPLES = sorted(ROOT.glob("examples/*.py"))


def python_code(page):
    if page.suffix == ".py":
        return page.read_text()
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "page", [page for page in PAGES + EXAMPLES if python_code(page)], ids=lambda page: page.name
)
def test_the_examples_run(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.sub(r"(?i)(total_timesteps(=|\": ))[\d_e]+", r"\g<1>8192", python_code(page))
    code = re.sub(r"\bsteps=\d+", "steps=5", code)
    exec(code, {"__name__": __name__})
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


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
            assert anchor in ("", *anchors), f"{page.name} links to {target}#{anchor}"
