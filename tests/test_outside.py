import pytest
from helpers import refusal, tool
from torch.utils.tensorboard import SummaryWriter

from tools.lib import outside

CLEAN = "agent,game,seed,frames,score,parameters\nBBF,Qbert,1,2000000,12189.5,40000\nBBF,MsPacman,1,2000000,-15.25,\n"


def rows(path):
    return [(row["agent"], row["game"], row["frames"], row["score"]) for row in outside.csv_rows(path)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        "My results\n\n" + CLEAN.replace(",", "\t") + "\t\t\t\n",
        CLEAN.replace("agent,game", " Agent , GAME").replace("Qbert", "Q*bert").replace("MsPacman", "Ms. Pac-Man"),
        CLEAN.replace("2000000", '"2,000,000"').replace("12189.5", '"12,189.50"').replace("-", "−"),
        CLEAN.replace("2000000", "2.00E+06").replace(",1,", ",1.0,").replace("40000", "40k"),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "scores.csv").write_bytes(text.encode())
    wanted = [("BBF", "Qbert", 2_000_000, 12189.5), ("BBF", "MsPacman", 2_000_000, -15.25)]
    assert rows(tmp_path / "scores.csv") == wanted


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("seed", "run").encode(), "no header with the columns"),
        (CLEAN.encode("utf-16"), "save it as CSV UTF-8"),
        (CLEAN.replace("Qbert", "Qbort").encode(), "line 2: unknown game"),
        (CLEAN.replace("-15.25", "n/a").encode(), "line 3: the score 'n/a' is not a number"),
        (CLEAN.replace("12189.5", "12,189.5").encode(), "line 2: it has more cells"),
        (CLEAN.replace(",", ";").replace("12189.5", "12.189").encode(), "may mark thousands or decimals"),
        ((CLEAN + CLEAN).encode(), "line 5: that agent, game, seed and frames came before"),
    ],
)
def test_a_doubtful_csv_is_refused_with_its_line(tmp_path, content, cause):
    (tmp_path / "scores.csv").write_bytes(content)
    assert cause in refusal("report", tmp_path / "scores.csv", "--output", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_outside_runs_stand_beside_ours_at_our_budget_and_are_marked(c51_run, tmp_path, capsys):
    with SummaryWriter(tmp_path / "runs" / "PhoenixNoFrameskip-v4__dqn_atari__3__1700000000") as writer:
        writer.add_text("hyperparameters", "|param|value|\n|-|-|\n|seed|3|\n|total_timesteps|1000|")
        for step in range(10, 1000, 20):
            writer.add_scalar("charts/episodic_return", step, step)
    (tmp_path / "theirs.csv").write_text("agent,game,seed,frames,score\nIQN,Phoenix,1,800,5\nIQN,Phoenix,1,1600,7\n")
    tool("report", c51_run, tmp_path / "runs", tmp_path / "theirs.csv", "--output", tmp_path / "out")
    _, beside, alone = (" ".join(part.split()) for part in capsys.readouterr().out.split("## "))
    assert "| dqn_atari (outside) | - | 380.0 |" in beside and "| IQN (outside) | - | 7.0 |" in beside
    assert alone.startswith("4,000 frames, outside runs of unknown protocol") and "| 950.0 |" in alone
