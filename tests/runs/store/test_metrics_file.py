from contextlib import closing

import pytest

from purejaxppo.runs.store.metrics_file import MetricsWriter


@pytest.mark.parametrize("checkpoint", [0, 1])
@pytest.mark.parametrize(("later", "updates"), [("", 1), ("0,1,8\n", 1), ("0,1,8\n1,1,8\n", 2)])
def test_an_update_counts_as_written_only_with_every_seeds_row(
    tmp_path, checkpoint, later, updates
):
    path = tmp_path / "metrics.csv"
    path.write_text(f"seed,update,step\n0,0,4\n1,0,4\n{later}")
    with closing(MetricsWriter(path)) as table:
        assert table.go_on_after(checkpoint, seeds=2) == updates
