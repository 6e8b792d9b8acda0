import json
import re
import shutil

import pandas as pd
import pytest
from helpers import read_json, tool
from hypothesis import given
from hypothesis import strategies as st

from tools import scores, tables

NFDRL_S = dict(zip(scores.ATARI5, (34540, 7.6, 17309.5, 20042, 25852), strict=True))


@pytest.fixture
def make(c51_run, tmp_path):
    """A real run folder, with the game, score and settings of the test's choice written into it."""

    def make(game="Phoenix", score=1000, seed=1, frames=1600, capped=False, sticky=0.25, **args):
        folder = tmp_path / "my runs" / str(len(list(tmp_path.glob("my runs/*"))))
        shutil.copytree(c51_run, folder, ignore=shutil.ignore_patterns("*.pt"))
        config, result = read_json(folder / "config.json"), read_json(folder / "result.json")
        config["args"] |= {"env_id": game, "seed": seed} | args
        config["protocol"] |= {"game": game, "sticky_actions": sticky}
        result |= {"game": game, "seed": seed, "frames": frames, "eval_returns": [score], "eval_capped": [capped]}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "result.json").write_text(json.dumps(result))
        return folder

    return make


@pytest.fixture
def report(tmp_path):
    def report():
        tool("report", f"{tmp_path / 'my runs'}/", "--output", tmp_path / "out")
        page = (tmp_path / "out" / "report.md").read_text("utf-8").split("## Scores in the NFDRL paper")[0]
        return re.sub(" +", " ", page), pd.read_csv(tmp_path / "out" / "runs.csv")

    return report


def test_atari5_needs_all_five_games_and_marks_stalling(make, report, tmp_path):
    for game, score in NFDRL_S.items():
        make(game, score, exp_name="whole", capped=game == "DoubleDunk")
    make("Phoenix", 4002, exp_name="partial")
    page, _ = report()
    honest = scores.atari5_of(NFDRL_S | {"DoubleDunk": -18.6})
    assert f"| 159.1 † | {honest:.1f} |" in page and "| 7.6 † |" in page
    assert "| partial | 1 | 1 | 50.0 | none: lacks BattleZone, DoubleDunk, NameThisGame, Qbert |" in page
    assert "| partial | whole | 1 | 0.00 |" in page
    assert all((tmp_path / "out" / name).stat().st_size > 5000 for name in re.findall(r"\((\S+\.png)\)", page))


def test_only_runs_with_the_same_settings_code_budget_and_protocol_are_averaged(make, report):
    make(score=100), make(score=300, seed=2, threads=8)
    make(score=1, learning_rate=0.1), make(score=2, frames=3200), make(score=3, sticky=0)
    for score, addition in (4, "\nEDITED = True\n"), (500, "\n# only a comment\n"):
        with (make(score=score, seed=3) / "c51_atari.py").open("a") as script:
            script.write(addition)
    page, table = report()
    assert sorted(table.groupby(["agent", "setting"])["score"].mean()) == [1, 2, 3, 4, 300]
    assert page.count("\n## ") == 3 and "learning_rate=0.1" in page and "1: 100.0; 2: 300.0; 3: 500.0" in page


def test_a_run_that_two_versions_of_a_script_trained_is_averaged_with_neither(make, report):
    code = (make(score=1) / "c51_atari.py").read_text("utf-8")
    (make(score=20, seed=2) / "c51_atari.1800000000.py").write_text(f"{code}EDITED = True\n", "utf-8")
    (make(score=300, seed=3) / "c51_atari.py").write_text(f"{code}EDITED = True\n", "utf-8")
    (make(score=3, seed=4) / "c51_atari.1800000000.py").write_text(f"{code}# only a comment\n", "utf-8")
    (make(score=5, seed=5) / "my_plots.py").write_text("not even Python")
    assert sorted(report()[1].groupby("agent")["score"].mean()) == [3, 20, 300]


def test_unfinished_damaged_and_repeated_runs_are_listed_and_left_out(make, report):
    make(), make()
    (make(seed=2) / "result.json").unlink()
    (make(seed=3) / "metrics.jsonl").write_text("{")
    page, table = report()
    assert len(table) == 1 and all(words in page for words in ("repeats the seed", "unfinished", "damaged"))


def test_files_saved_again_on_windows_give_the_same_report(make, report):
    folder = make()
    before = report()[0]
    for name, encoding in ("config.json", "utf-16"), ("result.json", "utf-8-sig"), ("metrics.jsonl", "utf-8-sig"):
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    assert report()[0] == before


def test_runs_with_no_finished_game_or_no_evaluation(make, report):
    (make() / "metrics.jsonl").write_text("")
    for folder in make(seed=2), make(seed=3):
        result = read_json(folder / "result.json") | {"eval_returns": [], "eval_capped": []}
        (folder / "result.json").write_text(json.dumps(result))
    (folder / "metrics.jsonl").write_text("")
    page, table = report()
    assert table["score"].tolist() == [1000, result["train_return"]]
    assert "training scores" in page and "has no score" in page


def test_a_name_stays_text(make, report, tmp_path):
    make(exp_name="=1+1 | <b>$x_$ 5%\\input")
    page, table = report()
    assert table["agent"][0] == "'=1+1 | <b>$x_$ 5%\\input"
    assert r"=1+1 \| \<b\>\$x\_\$ 5%\\input" in page
    assert r"\$x\_\$ 5\%\textbackslash{}input" in (tmp_path / "out" / "tables.tex").read_text("utf-8")


@given(st.text("ab |\\&%_\n[*", min_size=1))
def test_no_name_changes_the_shape_of_a_table(name):
    table = pd.DataFrame({"agent": [name], "score": ["1"]})
    assert [re.sub(r"\\.", "", line).count("|") for line in tables.markdown(table).split("\n")] == [3, 3, 3]
    bare = re.sub(r"\\.", "", tables.latex(table))
    assert bare.count("&") == 2 and "%" not in bare and "_" not in bare
