from tests.toy import ROOT, column, train_config
from trainer.runs.directory import RunDirectory
from trainer.runs.reports.page import page
from trainer.runs.reports.ranking import Outcome
from trainer.runs.reports.records import RunRecords


def test_a_run_is_judged_at_its_best_step(tmp_path):
    evaluator = ["evals={'eval': trainer.Evaluator(every=2)}", "checkpointer=trainer.checkpoints.Checkpointer()"]
    # The loss falls, so the highest is not the last.
    best = ["checkpointer.best_metric=eval/losses/total", "checkpointer.best_mode=max"]
    train_config(ROOT / "tests/toy_config.py", tmp_path, *evaluator, *best)
    saved = column(tmp_path, "losses/total", "eval")[-5:]
    directory = RunDirectory(tmp_path)
    assert Outcome.read({}, directory, failed=False).values["eval/losses/total"] == max(saved) != saved[-1]
    assert f'<td class="metric">{max(saved):.4g}<' in page([RunRecords.read("run", directory)])
