import itertools
import json
import re
import shutil
import subprocess
import tracemalloc

import pandas as pd
import pytest
from helpers import figures_drawn, lines_in, read_json, tool
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from tools import report as command
from tools.lib import latex, scores, tables

NFDRL_S = dict(zip(scores.ATARI5, (34540, 7.6, 17309.5, 20042, 25852), strict=True))


@pytest.fixture
def make(c51_run, tmp_path):
    """A real run folder, with the game, score and settings of the test's choice written into it."""

    def make(game="Phoenix", score=1000, seed=1, frames=1600, capped=False, sticky=0.25, size=208_568, **args):
        folder = tmp_path / "my runs" / str(len(list(tmp_path.glob("my runs/*"))))
        shutil.copytree(c51_run, folder, ignore=shutil.ignore_patterns("checkpoint", "*.pt", "evaluations.jsonl"))
        config, result = read_json(folder / "config.json"), read_json(folder / "result.json")
        config["args"] |= {"env_id": game, "seed": seed} | args
        config["protocol"] |= {"game": game, "sticky_actions": sticky}
        config["parameters"]["total"] = size
        result |= {"game": game, "seed": seed, "frames": frames, "eval_returns": [score], "eval_capped": [capped]}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "result.json").write_text(json.dumps(result))
        return folder

    return make


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Its figures are drawn once and not written, unless a test needs their files."""
    write = Figure.savefig

    def draw(figure, path, **_):
        if path.suffix == ".png":
            figure.draw_without_rendering()

    monkeypatch.setattr(Figure, "savefig", draw)

    def report(files=False):
        if files:
            monkeypatch.setattr(Figure, "savefig", write)
        tool("report", f"{tmp_path / 'my runs'}/", "--output", tmp_path / "out")
        page = (tmp_path / "out" / "report.md").read_text("utf-8").split("## Scores in the NFDRL paper")[0]
        return re.sub(" +", " ", page), pd.read_csv(tmp_path / "out" / "runs.csv")

    return report


def test_atari5_needs_all_five_games_and_only_stalling_that_pays_counts_as_random(make, report, monkeypatch):
    drawn = figures_drawn(monkeypatch)
    for game, score in NFDRL_S.items():
        make(game, score, exp_name="whole", capped=game in ("DoubleDunk", "Phoenix"))
    make("Phoenix", 4002, exp_name="partial")
    page, _ = report()
    honest = scores.atari5_of(NFDRL_S | {"DoubleDunk": -18.6})
    assert f"| {honest:.1f} † |" in page and "| -18.6 † |" in page and "| 20,042.0 |" in page
    assert "| partial | 1 | 1 | 50.0 | none: lacks BattleZone, DoubleDunk, NameThisGame, Qbert |" in page
    assert "| whole | partial | 1 | 1.00 |" in page
    points = {ax.get_title(): lines_in(ax)["whole"] for ax in drawn["parameters-1.png"].axes}
    assert points["Phoenix"] == [[208_568, 20042]] and points["Atari-5"] == [[208_568, pytest.approx(honest)]]
    assert {name.replace(".png", ".pdf") for name in re.findall(r"\((\S+\.png)\)", page)} < drawn.keys()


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


def test_unfinished_damaged_untrained_and_repeated_runs_are_listed_and_left_out(make, report):
    make(), make()
    (make(seed=2) / "result.json").unlink()
    (make(seed=3) / "metrics.jsonl").write_text("{")
    untrained = make(seed=4) / "result.json"
    untrained.write_text(json.dumps(read_json(untrained) | {"updates": 0}))
    page, table = report()
    assert len(table) == 1 and all(words in page for words in ("repeats the seed", "step 400 of 400", "damaged"))
    assert "before its first update" in page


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
    page, table = report(files=True)
    assert (tmp_path / "out" / "parameters-1.pdf").exists()
    assert table["agent"][0] == "'=1+1 | <b>$x_$ 5%\\input"
    assert r"=1+1 \| \<b\>\$x\_\$ 5%\\input" in page
    assert r"\$x\_\$ 5\%\textbackslash{}input" in (tmp_path / "out" / "tables.tex").read_text("utf-8")


@given(st.text("ab |\\&%_\n[*", min_size=1))
def test_no_name_changes_the_shape_of_a_table(name):
    table = pd.DataFrame({"agent": [name], "score": ["1"]})
    assert [re.sub(r"\\.", "", line).count("|") for line in tables.markdown(table).split("\n")] == [3, 3, 3]
    bare = re.sub(r"\\.", "", latex.tabular(table))
    assert bare.count("&") == 2 and "%" not in bare and "_" not in bare


def test_runs_that_overshoot_one_budget_differently_are_compared(make, report):
    make(frames=4800, total_timesteps=1200, num_envs=16), make(frames=4864, total_timesteps=1200, num_envs=32)
    page, _ = report()
    assert page.count("\n## ") == 1 and "| c51_atari num_envs=32 | c51_atari num_envs=16 | 1 | 0.50 |" in page


def test_a_seed_that_was_run_with_and_without_bfloat16_is_two_agents(make, report):
    make(bf16=True), make(bf16=False), make(bf16=False, seed=2)
    assert report()[1]["agent"].value_counts().to_dict() == {"c51_atari bf16=False": 2, "c51_atari bf16=True": 1}


def test_an_evaluation_on_the_way_counts_at_its_budget_before_the_run_is_complete(make, report):
    folder, fit = make(), {"levels": [0.1, 0.9], "under": [0.3, 0.85], "crps": 1.25}
    evaluation = {"frames": 800, "seconds": 1, "returns": [70, 90], "capped": [False] * 2, "calibration": fit}
    (folder / "evaluations.jsonl").write_text(json.dumps(evaluation) + "\n")
    (folder / "result.json").unlink()
    page, table = report()
    assert table[["frames", "score"]].to_numpy().tolist() == [[800, 80]] and "| 0 of 2 | 1.25 | 20% |" in page


@pytest.fixture
def three_sizes(make):
    """Two heads, on two games and two seeds. The flow scores its size, and C51 half of that."""
    for name, factor in ("c51_atari", 0.5), ("nfdrl_atari", 1):
        for size, game, seed in itertools.product([12_000, 40_000, 160_000], ["Phoenix", "Qbert"], [1, 2]):
            make(game, factor * size + 2 * seed - 3, seed, size=size - 10, exp_name=name, parameters=size)


def test_an_agents_sizes_make_one_line_and_only_like_sizes_are_paired(three_sizes, report, monkeypatch):
    drawn = figures_drawn(monkeypatch)
    page, _ = report()
    phoenix = lines_in(drawn["parameters-1.pdf"].axes[0])
    assert phoenix["NFDRL"] == [[11_990, 12_000], [39_990, 40_000], [159_990, 160_000]] and len(phoenix["C51"]) == 3
    assert drawn["aggregate-1.pdf"].axes[0].get_title() == "IQM over 2 games"
    pairs = re.findall(r"\| nfdrl_atari parameters=(\w+) \| c51_atari parameters=(\w+) \| 2 \| 1.00", page)
    assert pairs == [("12k", "12k"), ("40k", "40k"), ("160k", "160k")] and page.count("| c51_atari parameters=12k") == 4


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_tables_compile(three_sizes, make, report, tmp_path):
    make("DoubleDunk", -2, capped=True, exp_name="[a very long name] with $_#%&\\ in it")
    report()
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}\end{document}"
    assert subprocess.run(["pdflatex", "-halt-on-error", paper], cwd=tmp_path / "out", input=b"").returncode == 0


def test_a_runs_games_are_not_kept_once_it_is_read(make, tmp_path):
    game = {"step": 400, "frames": 1600, "seconds": 1.5, "return": 100.0, "truncated": False}
    for seed in range(4):
        (make(seed=seed) / "metrics.jsonl").write_text(f"{json.dumps(game)}\n" * 5000)
    command.collect([tmp_path / "my runs" / "0"])  # so that what is imported on first use does not count
    tracemalloc.start()
    found, _ = command.collect([tmp_path / "my runs"])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(found) == 4 and kept < 4 * 200_000  # as records, a run's games take 2 MB
