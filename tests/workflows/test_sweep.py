import csv
import shlex

from mmconsistent.cli.main import main
from mmconsistent.reports.run_files import read_metrics
from mmconsistent.reports.table import write_tables
from mmconsistent.workflows import time_budget
from tests.helpers import quick_arguments


def test_a_sweep_goes_on_where_it_stopped_and_refuses_other_settings(scenes, tmp_path, capsys, monkeypatch):
    folder = tmp_path / "it's $(a) table"

    def sweep(*options, settings=None):
        code = main(
            ["sweep", "demo", "--percents", "50", *options, *map(str, quick_arguments(scenes, folder, settings))]
        )
        printed = capsys.readouterr()
        return code, printed.out + printed.err

    monkeypatch.setattr(time_budget, "TRIAL_STEPS", 2)
    assert "1 of 1 runs are unfinished" in sweep("--folds", "1")[1]
    score = 100 * read_metrics(folder / "demo/percent50_fold1")["mAP"]
    assert f"| demo | {score:.1f} (missing folds: 2) |" in sweep("--folds", "1", "2", "--only", "table")[1]
    assert "Training" not in sweep("--folds", "1")[1]

    sweep("--folds", "1", "2", "--only", "slurm")
    script = (folder / "sweep.sbatch").read_text()
    assert "--array=0-0" in script
    assert str(folder / "demo/percent50_fold2") in shlex.split(script.splitlines()[-2])

    code, message = sweep("--folds", "1", "2", "--only", "table", settings={"model.unlabeled.weight": 3})
    assert code == 2
    assert "model.unlabeled.weight: 1.0 -> 3" in message


def test_the_table_gives_mean_and_deviation_and_keeps_names_as_text(tmp_path):
    markdown = write_tables({"=a_b|c": {1: {1: 0.2, 2: 0.22, 3: 0.24}, 10: {1: None}}}, tmp_path)
    assert markdown.splitlines()[2] == r"| =a_b\|c | 22.0 ± 2.0 | – (missing folds: 1) |"
    assert r"=a\_b\textbar{}c & 22.0 $\pm$ 2.0 &" in (tmp_path / "table.tex").read_text()
    assert list(csv.reader((tmp_path / "table.csv").open()))[1] == ["'=a_b|c", "1", "22.0", "2.0", ""]
