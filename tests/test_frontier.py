import pandas as pd
import pytest
from helpers import lines_in, study_rows

from tools.lib import frontier, scores, summary

HUMAN_ATARI5 = 101**0.9653 - 1  # 101 to the power of the weights' sum, less 1


def agent(name, budget, encoder="pooled", frames=2_000_000, **which):
    size = {"budget": budget, "parameters": budget - 1, "frames": frames}
    return [row | size for row in study_rows(name, encoder=encoder, **which)]


def test_a_heads_sizes_make_one_line_and_other_recipes_frames_and_part_agents_stay_off_it(tmp_path):
    records = agent("nfdrl", 159_120) + agent("nfdrl", 12_000) + agent("nfdrl", 40_000)
    records += agent("nfdrl", 160_912, "compact") + agent("nfdrl", 1_741_584, "nature")
    records += agent("vf", 40_000, frames=1_000_000) + agent("c51", 40_000, games=["Qbert"])
    pd.DataFrame(records).to_csv(tmp_path / "part.csv", index=False)
    runs = frontier.runs(summary.scored(tmp_path / "part.csv"))
    assert summary.headline(runs)["agent"].tolist() == ["NFDRL, 12k", "NFDRL, 40k", "NFDRL", "NFDRL, compact"]
    lines = lines_in(frontier.draw(runs).axes[0])
    human = pytest.approx(HUMAN_ATARI5, abs=0.06)
    assert lines["NFDRL"] == [[11_999, human], [39_999, human], [159_119, human]]
    assert lines["NFDRL, compact"] == [[160_911, human]]
    assert [39_000_000, 104] in lines["published, evaluation"]


def test_the_small_curves_keep_sizes_apart_and_leave_out_agents_without_a_budget(tmp_path):
    runs = [(12_000, 1, 100), (40_000, 1, 200), (40_000, 2, 400), (159_120, 1, 900)]
    table = pd.DataFrame(runs, columns=["budget", "seed", "score"])
    table = table.assign(agent="nfdrl", encoder="pooled", game="Qbert", frames=80_000, seconds=1)
    table.to_csv(tmp_path / "curves.csv", index=False)
    (ax,) = frontier.draw_curves(summary.named(tmp_path / "curves.csv")).axes
    assert lines_in(ax) == {"NFDRL, 12k": [[0.08, 100]], "NFDRL, 40k": [[0.08, 300]]}


@pytest.mark.parametrize(
    ("name", "agent", "encoder"), [("C51", "C51", "Nature"), ("IQN", "IQN", "Nature"), ("IQN, Impala", "IQN", "Impala")]
)
def test_dopamines_points_are_those_of_its_curves(name, agent, encoder):
    point = pd.read_csv(scores.DATA / "published.csv", index_col="agent").loc[name]
    own = scores.dopamine().query("agent == @agent and encoder == @encoder and frames == @point.frames")
    assert scores.atari5_of(own.set_index("game")["score"]) == pytest.approx(point.atari5, rel=0.03, abs=0.05)
