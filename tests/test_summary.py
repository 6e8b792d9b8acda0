import pytest
from helpers import study_rows

from tools.lib import summary


def test_the_headline_scores_stalls_as_random_only_where_they_pay_and_lists_only_agents_with_all_games(scored):
    whole = study_rows("nfdrl")
    whole[1] |= {"eval_return_capped_as_random": -18.6, "eval_truncated": 10}
    whole[3] |= {"eval_return_capped_as_random": 761.4, "eval_truncated": 10}  # Phoenix had earned its points
    (row,) = summary.headline(scored(whole + study_rows("nfdrl", ["Qbert"], "nature"))).to_dict("records")
    assert (row["agent"], row["parameters on Phoenix"], row["DoubleDunk"]) == ("NFDRL", "7", "-18.6 †")
    assert row["Phoenix"] == "7,243"
    # At 100% of human, Atari-5 is 101 to the power of its weights' sum, less 1. DoubleDunk's weight is 0.0679.
    assert float(row["Atari-5"]) == pytest.approx(101**0.8974 - 1, abs=0.06)


def test_dopamine_is_quoted_at_the_same_frames_and_beside_training_scores(scored):
    table = summary.beside_dopamine(scored([row | {"eval_return": 0} for row in study_rows("c51")])).set_index("agent")
    assert table["Qbert"]["C51"] == "13,455" and table["Qbert"]["Dopamine's C51"] == "244"
    assert table["Atari-5"]["Dopamine's QR-DQN"] == "12.9"


@pytest.mark.parametrize(("encoder", "budget", "size"), [("compact", 159_465, "compact"), ("pooled", 40_000, "40k")])
def test_ablations_stand_beside_runs_of_the_same_size_games_and_seeds(scored, encoder, budget, size):
    runs = study_rows("vf") + study_rows("vf", seed=3) + study_rows("c51", encoder="nature")
    runs += study_rows("vf", encoder="pooled") + study_rows("vf", encoder="pooled", budget=40_000)
    ablated = study_rows("ivf", ["Qbert"], encoder, budget=budget)
    table = summary.ablations(summary.sized(scored(runs)), summary.sized(scored(ablated)))
    assert table[["agent", "each seed"]].to_numpy().tolist() == [
        [f"IVF, {size}", "1: 13,455.0"],
        [f"Value Forcing, {size}", "1: 13,455.0"],
    ]


def test_the_validation_table_keeps_the_two_measures_apart(scored):
    capped = study_rows("c51", ["Qbert"])[0] | {"eval_return": 500, "eval_truncated": 1}
    assert summary.validation(scored([capped, *study_rows("vf", ["Qbert"])])).to_numpy().tolist() == [
        ["evaluation", "Qbert", "164", "500", "13,455", "13,455"],
        ["training", "Qbert", "164", "13,455", "13,455", "13,455"],
    ]


def test_breadth_quotes_iqn_at_the_frames_of_our_evaluation(scored):
    (late,) = study_rows("nfdrl", ["Qbert"], "pooled")
    runs = scored([late | {"eval_return": 500}, late | {"frames": 1_000_000, "eval_return": 0}])
    assert summary.breadth(summary.sized(runs)).to_numpy().tolist() == [
        ["Qbert", "164", "500", "13,455", "602", "13,455"]
    ]


def test_each_evaluation_of_the_default_size_has_its_own_line(scored):
    def pooled(budget, frames, **which):
        return [row | {"budget": budget, "frames": frames} for row in study_rows("nfdrl", encoder="pooled", **which)]

    early = [row | {"frames": 1_000_000} for row in study_rows("nfdrl")]
    runs = pooled(159_120, 2_000_000) + pooled(159_120, 10_000_000, games=["Qbert"]) + pooled(12_000, 2_000_000)
    runs = scored(runs + study_rows("nfdrl") + early)
    table = summary.by_frames(runs)[["size", "frames", "runs", "Phoenix", "Atari-5"]]
    assert table.to_numpy().tolist() == [
        ["159,120", "2M", "5", "7,243", "85.1"],  # 101 to the power of 0.9653, less 1
        ["159,120", "10M", "1", "-", "-"],
        ["-", "40M", "-", "20,042", "159.1"],
    ]
    assert summary.final(runs)[["encoder", "frames"]].to_numpy().tolist() == [["compact", 2_000_000]] * 5
