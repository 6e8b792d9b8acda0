from itertools import combinations, product

import numpy as np
import pytest
from helpers import study_rows

from tools.lib import frontier, scores, versus


@pytest.fixture
def small(scored):
    return lambda records: frontier.runs(scored(records))


def test_a_row_has_the_flows_lead_and_one_seed_cannot_make_it_significant(small):
    measures = "eval_return", "eval_return_capped_as_random"
    random = [row | dict.fromkeys(measures, scores.random_score(row["game"])) for row in study_rows("c51")]
    runs = small(study_rows("nfdrl") + random + study_rows("c51", encoder="nature"))
    (row,) = versus.leads(runs).to_dict("records")
    assert (row["flow"], row["best C51"], row["P(flow wins)"]) == ("NFDRL", "C51", "1.00")
    assert float(row["lead in Atari-5"]) == pytest.approx(101**0.9653 - 1, abs=0.06)
    assert float(row["p"]) == pytest.approx(2 / 2**5, abs=0.003)  # all five games go one way, or all the other


def test_training_scores_can_rank_agents_that_tie_in_evaluation(small):
    slow = [row | {"train_return_last_million": -100} for row in study_rows("nfdrl")]  # below random play in every game
    runs = small(slow + study_rows("c51"))
    (evaluation,) = versus.leads(runs).to_dict("records")
    (training,) = versus.leads(runs, "normalised_training").to_dict("records")
    assert (evaluation["P(flow wins)"], training["P(flow wins)"]) == ("0.50", "0.00")
    assert float(training["lead in Atari-5"]) == pytest.approx(1 - 101**0.9653, abs=0.06)


@pytest.mark.parametrize("seed", range(3))
def test_the_permutation_test_agrees_with_counting_every_deal(seed):
    played = np.random.default_rng(seed).uniform(0.1, 1, (5, 3))  # X has the first two runs of each game, Y the third

    def gap(deal):
        x = np.array([runs[list(own)].mean() for runs, own in zip(played, deal, strict=True)])
        x, y = (np.prod((1 + 100 * means) ** list(scores.ATARI5.values())) for means in (x, played.sum(1) - 2 * x))
        return abs(x - y)

    wider = [gap(deal) >= gap([(0, 1)] * 5) for deal in product(combinations(range(3), 2), repeat=5)]
    assert versus.permutation_p([*played[:, :2], *played[:, 2:]]) == pytest.approx(np.mean(wider), abs=0.01)


def test_a_gap_falls_on_the_game_that_causes_it(small):
    flow = study_rows("vf")
    flow[1] |= {"eval_return_capped_as_random": -24}  # below random play, which Atari-5 counts as random play
    flow[4] |= dict.fromkeys(["eval_return", "eval_return_capped_as_random"], 163.9 + 0.1 * (13455 - 163.9))
    (factors,) = versus.gaps(small(flow + study_rows("c51"))).iloc[:, 3:].astype(float).to_numpy()
    dunk, qbert = (1 / 101) ** 0.0679, (11 / 101) ** 0.0805
    assert factors == pytest.approx([1, dunk, 1, 1, qbert, dunk * qbert], abs=0.006)


def test_a_study_with_one_agent_has_nothing_to_compare(small):
    runs = small(study_rows("nfdrl") + study_rows("c51", ["Qbert"]))
    assert versus.leads(runs).empty and versus.gaps(runs).empty


def test_each_flow_meets_the_best_c51_of_its_own_size(small):
    def agent(name, budget, weak=False):
        rows = study_rows(name, encoder="pooled", budget=budget)
        return [row | {"eval_return": 2_360} if weak and row["game"] == "BattleZone" else row for row in rows]

    runs = agent("nfdrl", 40_000) + agent("c51", 40_000) + agent("c51-14", 40_000, weak=True)
    runs += agent("vf", 12_000, weak=True) + agent("c51", 12_000, weak=True) + agent("c51-14", 12_000)
    runs += agent("nfdrl", 159_120)  # with no C51 to meet
    assert versus.leads(small(runs)).iloc[:, :4].to_numpy().tolist() == [
        ["12k", "Value Forcing", "C51, 14 atoms", "-71.3"],  # random play on BattleZone: 101^0.5833 less 101^0.9653
        ["40k", "NFDRL", "C51", "0.0"],
    ]
