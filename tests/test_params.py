import json

from helpers import figures_drawn, lines_in, read_json, refusal, tiny, tool

import tools
from tools.lib import manual, summary
from utils import models


def test_counts_are_those_worked_by_hand(capsys):
    tool("params", "--env-id", "Phoenix", "--encoder", "nature", "--json")
    c51, nfdrl, vf = json.loads(capsys.readouterr().out)
    assert (c51["script"], c51["encoder"], c51["total"], c51["bytes"]) == (
        "c51_atari.py",
        1_684_128,
        1_893_432,
        7_573_728,
    )
    assert nfdrl["head"] == 513 * 8 * 14
    assert vf["head"] == 513 * 8 + 513 * 64 + 8 * 64 + 4 * 64 + 65 * 64 + 65
    encoder = 20**2 * 32 * 4 * 8**2 + 9**2 * 64 * 32 * 4**2 + 7**2 * 64 * 64 * 3**2 + 3136 * 512
    assert vf["multiply_adds"] == encoder + 512 * 8


def test_the_compact_agents_are_those_of_the_study(capsys):
    tool("params", "--json", "--encoder", "compact")
    published = summary.read(manual.RESULTS / "atari5.csv").query("encoder == 'compact' and game == 'Phoenix'")
    sizes = {(row["script"].removesuffix("_atari.py"), row["total"]) for row in json.loads(capsys.readouterr().out)}
    assert sizes == set(zip(published["agent"], published["parameters"], strict=True))


def test_a_scripts_flag_may_stand_anywhere(capsys):
    for words in ["--encoder", "nature", "--json"], ["--json", "--no-cuda", "c51_atari.py", "--encoder=nature"]:
        tool("params", *words)
        assert json.loads(capsys.readouterr().out)[0]["total"] == 1_893_432


def test_flags_reach_the_script_and_a_figure_is_drawn(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    drawn = figures_drawn(monkeypatch)
    tool("params", "c51_atari.py --n-atoms 14", "nfdrl-atari", "--env-id", "q*bert")
    assert capsys.readouterr().out.count("155,060") == 2
    c51, nfdrl = lines_in(drawn["params.png"].axes[0]).values()
    assert c51 == [[atoms, 145 * 6 * atoms] for atoms, _ in c51] and {size for _, size in nfdrl} == {145 * 6 * 14}


def test_training_params_and_a_loaded_model_agree_on_a_budget(script, tmp_path, capsys):
    folder = script.train(tiny(script, tmp_path / "run", parameters=12_000, total_timesteps=100, eval_episodes=0))
    capsys.readouterr()
    tool("params", script.__file__, "--parameters", "12k", "--json", "--figure", tmp_path / "heads.png")
    (row,) = json.loads(capsys.readouterr().out)
    trained = read_json(folder / "result.json")["parameters"]
    assert row.items() >= trained.items() == models.sizes(tools.load(folder)).items()
    assert 11_400 <= row["total"] <= 12_000


def test_a_budget_that_cannot_be_met_is_refused_before_any_run(tmp_path):
    assert "fixed size" in refusal("params", "--parameters", "40k", "--encoder", "nature")
    sweep = "sweep", "c51_atari.py", "--games", "Qbert", "BattleZone", "--output", tmp_path / "sweep"
    assert "the smallest that fits is" in refusal(*sweep, "--vary", "parameters", "8k", "40k")
    assert not list(tmp_path.iterdir())
