import csv
import statistics

import pytest

from tests.toy import ROOT, column
from trainer.__main__ import main

CONFIG = """
from tests.toy_config import get_config

def sweep():
    return [{"optimizer.learning_rate": rate, "seed": seed} for rate, seed in [(0.001, 0), (0.1, 0), (0.1, 1)]]
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (tmp_path / "swept.py").write_text(CONFIG)
    return lambda *flags: main(["sweep", f"--cfg={tmp_path / 'swept.py'}", f"--cfg.workdir={tmp_path}", *flags])


def results(folder):
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


@pytest.mark.end_to_end
def test_points_are_ranked_by_their_mean_over_seeds_and_one_can_run_alone(sweep, tmp_path, capfd):
    assert sweep("--index=1") == 0
    assert [row["status"] for row in results(tmp_path)] == ["1 unfinished"] * 2
    assert sweep() == 0 and "This run has finished" in capfd.readouterr().out
    best, worst = results(tmp_path)
    losses = [column(tmp_path / name, "losses/total", "eval")[0] for name in best["workdirs"].split()]
    assert (best["optimizer.learning_rate"], best["seeds"], worst["rank"]) == ("0.1", "2", "2")
    assert [float(best[name]) for name in ("eval/losses/total", "std")] == [
        statistics.fmean(losses),
        statistics.stdev(losses),
    ]


@pytest.mark.end_to_end
def test_one_failure_does_not_end_the_rest(sweep, tmp_path):
    assert sweep("--grid=model.inputs==wrong,batch.x") == 1
    assert [(row["model.inputs"], row["status"]) for row in results(tmp_path)] == [
        ("batch.x", "finished"),
        ("'=wrong", "1 failed"),
    ]


@pytest.mark.parametrize("flag", ["--grid=sed=1,2", "--grid=seed=1,x", "--grid=seed=1,1", "--grid=seed", "--index=3"])
def test_a_wrong_grid_is_refused_before_any_point_runs(sweep, tmp_path, flag):
    assert sweep(flag) == 2 and not list(tmp_path.glob("*/config.json"))
