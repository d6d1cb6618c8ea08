import json

import pytest

from benchmarks import counts, language, learning, pages, speed

RESULTS = json.loads(pages.RESULTS.read_text())
COMMANDS = {"speed": speed, "learning": learning, "counts": counts, "language": language}
EXPERIMENTS = {
    f"{command} {name}": experiment
    for command, module in COMMANDS.items()
    for name, experiment in module.EXPERIMENTS.items()
}


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_a_page_is_up_to_date_with_the_results(page):
    text = page.read_text()
    assert pages.refreshed(text, RESULTS) == text, "Run python -m benchmarks.pages"


def test_the_pages_show_every_experiment_and_no_other():
    shown = {name for page in pages.PAGES for name in pages.BLOCK.findall(page.read_text())}
    assert shown - {"readme", "gpu"} == set(EXPERIMENTS)


def test_every_result_is_of_a_case_that_can_be_measured_again():
    for name in RESULTS.keys() - {"gpu"}:
        assert set(RESULTS[name]) <= set(EXPERIMENTS[name].cases), name


def test_all_times_are_from_one_machine():
    timed = [rows for name, rows in RESULTS.items() if name.startswith("speed ")]
    assert len({row["source"]["machine"] for rows in timed for row in rows.values()}) == 1


def test_a_block_is_replaced_by_its_table_and_sources():
    source = {"flags": "", "machine": "an abacus", "software": "beads 1"}
    rows = {
        "a": {"Workload": "a", "Steps": 1000, "Fused": 1.0, "raw": [1], "source": source},
        "b": {"Workload": "b", "Fused": 2.0, "source": source},
        "c": {"Workload": "c", "Fused": 4.0, "source": source | {"flags": " --length 2"}},
    }
    page = "Before\n<!-- results: speed rejax -->\nstale\n<!-- end -->\nAfter"
    lines = pages.refreshed(page, {"speed rejax": rows}).splitlines()
    assert [line for line in lines if line] == [
        "Before",
        "<!-- results: speed rejax -->",
        "| Workload | Steps | Fused |",
        "| --- | ---: | ---: |",
        "| a | 1,000 | 1.00 |",
        "| b |  | 2.00 |",
        "| c |  | 4.00 |",
        "| geometric mean |  | 2.00 |",
        "From `python -m benchmarks.speed rejax`, on an abacus, with beads 1.",
        "For c: `python -m benchmarks.speed rejax --length 2`, on an abacus, with beads 1.",
        "<!-- end -->",
        "After",
    ]
