from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from helpers import study_rows

from tools.lib import scores, summary


@pytest.fixture
def scored(tmp_path):
    def through_a_file(records):
        pd.DataFrame(records).to_csv(tmp_path / "part.csv", index=False)
        return summary.scored(tmp_path / "part.csv")

    return through_a_file


def test_the_headline_scores_stalls_as_random_only_where_they_pay_and_lists_only_agents_with_all_games(scored):
    whole = study_rows("nfdrl")
    whole[1] |= {"eval_return_capped_as_random": -18.6, "eval_truncated": 10}
    whole[3] |= {"eval_return_capped_as_random": 761.4, "eval_truncated": 10}  # Phoenix had earned its points
    (row,) = summary.headline(scored(whole + study_rows("nfdrl", ["Qbert"], "nature"))).to_dict("records")
    assert (row["agent"], row["parameters on Phoenix"], row["DoubleDunk"]) == ("NFDRL", "7", "-18.6 †")
    assert row["Phoenix"] == "7,243"
    # At 100% of human, Atari-5 is 101 to the power of its weights' sum, less 1. DoubleDunk's weight is 0.0679.
    assert float(row["Atari-5"]) == pytest.approx(101**0.8974 - 1, abs=0.06)


def test_a_pair_has_the_lead_of_x_and_one_seed_cannot_make_it_significant(scored):
    measures = "eval_return", "eval_return_capped_as_random"
    random = [row | dict.fromkeys(measures, scores.random_score(row["game"])) for row in study_rows("c51")]
    (row,) = summary.pairs(scored(study_rows("nfdrl") + random + study_rows("c51", encoder="nature"))).to_dict(
        "records"
    )
    assert (row["X"], row["Y"], row["P(X beats Y)"]) == ("NFDRL", "C51", "1.00")
    assert float(row["X's lead in Atari-5"]) == pytest.approx(101**0.9653 - 1, abs=0.06)
    assert float(row["p"]) == pytest.approx(2 / 2**5, abs=0.003)  # all five games go one way, or all the other


def test_training_scores_can_rank_agents_that_tie_in_evaluation(scored):
    slow = [row | {"train_return_last_million": -100} for row in study_rows("nfdrl")]  # below random play in every game
    runs = scored(slow + study_rows("c51"))
    (evaluation,) = summary.pairs(runs).to_dict("records")
    (training,) = summary.pairs(runs, "normalised_training").to_dict("records")
    assert (evaluation["P(X beats Y)"], training["P(X beats Y)"]) == ("0.50", "0.00")
    assert float(training["X's lead in Atari-5"]) == pytest.approx(1 - 101**0.9653, abs=0.06)


@pytest.mark.parametrize("seed", range(3))
def test_the_permutation_test_agrees_with_counting_every_deal(seed):
    played = np.random.default_rng(seed).uniform(0.1, 1, (5, 3))  # X has the first two runs of each game, Y the third

    def gap(deal):
        x = np.array([runs[list(own)].mean() for runs, own in zip(played, deal, strict=True)])
        x, y = (np.prod((1 + 100 * means) ** list(scores.ATARI5.values())) for means in (x, played.sum(1) - 2 * x))
        return abs(x - y)

    wider = [gap(deal) >= gap([(0, 1)] * 5) for deal in product(combinations(range(3), 2), repeat=5)]
    assert summary.permutation_p([*played[:, :2], *played[:, 2:]]) == pytest.approx(np.mean(wider), abs=0.01)


def test_a_gap_falls_on_the_game_that_causes_it(scored):
    flow = study_rows("vf")
    flow[1] |= {"eval_return_capped_as_random": -24}  # below random play, which Atari-5 counts as random play
    flow[4] |= dict.fromkeys(["eval_return", "eval_return_capped_as_random"], 163.9 + 0.1 * (13455 - 163.9))
    (factors,) = summary.gaps(scored(flow + study_rows("c51"))).iloc[:, 1:].astype(float).to_numpy()
    dunk, qbert = (1 / 101) ** 0.0679, (11 / 101) ** 0.0805
    assert factors == pytest.approx([1, dunk, 1, 1, qbert, dunk * qbert], abs=0.006)


def test_a_study_with_one_agent_has_nothing_to_compare(scored):
    runs = scored(study_rows("nfdrl") + study_rows("c51", ["Qbert"]))
    assert summary.pairs(runs).empty and summary.gaps(runs).empty


def test_dopamine_is_quoted_at_the_same_frames_and_beside_training_scores(scored):
    table = summary.beside_dopamine(scored([row | {"eval_return": 0} for row in study_rows("c51")])).set_index("agent")
    assert table["Qbert"]["C51"] == "13,455" and table["Qbert"]["Dopamine's C51"] == "244"
    assert table["Atari-5"]["Dopamine's QR-DQN"] == "12.9"


def test_ablations_stand_beside_compact_runs_of_the_same_games_and_seeds(scored):
    runs = scored(study_rows("vf") + study_rows("vf", seed=3) + study_rows("c51", encoder="nature"))
    table = summary.ablations(runs, scored(study_rows("ivf", ["Qbert"])))
    assert table[["agent", "each seed"]].to_numpy().tolist() == [
        ["IVF", "1: 13,455.0"],
        ["Value Forcing", "1: 13,455.0"],
    ]


def test_the_validation_table_keeps_the_two_measures_apart(scored):
    capped = study_rows("c51", ["Qbert"])[0] | {"eval_return": 500, "eval_truncated": 1}
    assert summary.validation(scored([capped, *study_rows("vf", ["Qbert"])])).to_numpy().tolist() == [
        ["evaluation", "Qbert", "164", "500", "13,455", "13,455"],
        ["training", "Qbert", "164", "13,455", "13,455", "13,455"],
    ]


def test_each_size_and_evaluation_of_the_pooled_encoder_has_its_own_line(scored):
    def pooled(budget, frames, **which):
        return [row | {"budget": budget, "frames": frames} for row in study_rows("nfdrl", encoder="pooled", **which)]

    early = [row | {"frames": 1_000_000} for row in study_rows("nfdrl")]
    runs = pooled(40_000, 2_000_000) + pooled(40_000, 10_000_000, games=["Qbert"]) + pooled(12_000, 2_000_000)
    runs = scored(runs + study_rows("nfdrl") + early)
    table = summary.by_frames(runs)[["size", "frames", "runs", "Phoenix", "Atari-5"]]
    assert table.to_numpy().tolist() == [
        ["12,000", "2M", "5", "7,243", "85.1"],  # 101 to the power of 0.9653, less 1
        ["40,000", "2M", "5", "7,243", "85.1"],
        ["40,000", "10M", "1", "-", "-"],
        ["-", "40M", "-", "20,042", "159.1"],
    ]
    assert summary.final(runs)[["encoder", "frames"]].to_numpy().tolist() == [["compact", 2_000_000]] * 5
