import pandas as pd
import pytest

from results import summary

HUMAN = {"BattleZone": 37187.5, "DoubleDunk": -16.4, "NameThisGame": 8049.0, "Phoenix": 7242.6, "Qbert": 13455.0}


def rows(agent, games=HUMAN, encoder="compact", seed=1):
    """Human scores, in evaluation and in training."""
    alike = {"agent": agent, "encoder": encoder, "seed": seed, "frames": 2_000_000, "eval_episodes": 10}
    measures = "eval_return", "eval_return_capped_as_random", "train_return_last_million"
    return [
        alike | {"game": game, "parameters": len(game), "eval_truncated": 0} | dict.fromkeys(measures, HUMAN[game])
        for game in games
    ]


@pytest.fixture
def scored(tmp_path):
    def through_a_file(records):
        pd.DataFrame(records).to_csv(tmp_path / "part.csv", index=False)
        return summary.scored(tmp_path / "part.csv")

    return through_a_file


def test_the_headline_scores_stalls_as_random_and_lists_only_agents_with_all_games(scored):
    whole = rows("nfdrl")
    whole[1] |= {"eval_return_capped_as_random": -18.6, "eval_truncated": 10}
    (row,) = summary.headline(scored(whole + rows("nfdrl", ["Qbert"], "nature"))).to_dict("records")
    assert (row["agent"], row["parameters on Phoenix"], row["DoubleDunk"]) == ("NFDRL", "7", "-16.4 †")
    # At 100% of human, Atari-5 is 101 to the power of its weights' sum, less 1. DoubleDunk's weight is 0.0679.
    assert float(row["with stalled games as scored"]) == pytest.approx(101**0.9653 - 1, abs=0.06)
    assert float(row["Atari-5"]) == pytest.approx(101**0.8974 - 1, abs=0.06)


def test_dopamine_is_quoted_at_the_same_frames_and_beside_training_scores(scored):
    table = summary.beside_dopamine(scored([row | {"eval_return": 0} for row in rows("c51")])).set_index("agent")
    assert table["Qbert"]["C51"] == "13,455" and table["Qbert"]["Dopamine's C51"] == "244"
    assert table["Atari-5"]["Dopamine's QR-DQN"] == "12.9"


def test_ablations_stand_beside_compact_runs_of_the_same_games_and_seeds(scored):
    runs = scored(rows("vf") + rows("vf", seed=3) + rows("c51", encoder="nature"))
    table = summary.ablations(runs, scored(rows("ivf", ["Qbert"])))
    assert table[["agent", "each seed"]].to_numpy().tolist() == [
        ["IVF", "1: 13,455.0"],
        ["Value Forcing", "1: 13,455.0"],
    ]
