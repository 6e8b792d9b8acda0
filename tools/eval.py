"""Play whole games with a trained agent, under the protocol that it was trained with."""

import argparse
import json
import math
from statistics import fmean

from tools.lib import agents, cli, scores
from utils import calibration, models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    agents.add_arguments(parser)
    parser.add_argument("--episodes", type=cli.at_least(1, 10_000), default=10, help="games to play (default: 10)")
    parser.add_argument("--json", action="store_true", help="print only a JSON object")


def run(options: argparse.Namespace) -> None:
    trained = agents.from_options(options)
    protocol = trained.protocol
    _, found = models.evaluate(trained.agent, protocol, options.episodes, trained.args, trained.script.feedback)
    if options.json:
        print(json.dumps({"game": protocol.game, "step": trained.step} | found))
        return

    mean, margin = fmean(found["returns"]), scores.mean_interval(found["returns"])
    human = scores.normalise(protocol.game, mean)
    print(protocol)
    print(trained.describe())
    print(f"mean score        {mean:,.1f}" + ("" if math.isnan(margin) else f" ± {margin:,.1f} (95% interval)"))
    print(f"human-normalised  {'no baseline for this game' if math.isnan(human) else f'{human:.1%}'}")
    print(f"at the frame cap  {sum(found['capped'])} of {options.episodes} games")
    if fit := found["calibration"]:
        print(f"\nCalibration over {fit['states']:,} states: the two rows agree if the distributions are right.")
        print("predicted quantile " + "".join(f"{level:6.0%}" for level in calibration.LEVELS))
        print("returns under it   " + "".join(f"{share:6.0%}" for share in fit["under"]))
        print(f"mean return        {fit['realised_mean']:6.3g}, where it predicted {fit['predicted_mean']:.3g}")
        print(f"CRPS               {fit['crps']:6.3g} {trained.units}; lower is better")
    else:
        print("\nNo calibration: the frame cap came before any return was known.")
