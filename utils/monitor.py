"""The wrapper that records a run and owns its folder. Nothing here changes what the agent learns."""

import math
import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch

from . import InputError, atari, command, flags, hardware, models, parts, provenance, video
from .calibration import Feedback
from .logs import Logs
from .replay import ReplayBuffer
from .run_folder import FORMAT, Record, RunFolder, late_games
from .settings import OPERATIONAL

LOG_UPDATES = 100  # between points of the losses' charts


class Monitor:
    """The games of a run: `send` actions and `recv` what they did, once in each of its `steps`.

    Between steps it logs, evaluates and saves, and when they end it writes the model and the result.
    `state` names all that a resume must restore. Its "average", or else its "agent", becomes the model.
    `feedback` is the script's, so that an evaluation can tell which returns the agent tried to predict.
    """

    def __init__(self, args: Any, state: dict[str, Any], feedback: Feedback, script: str) -> None:
        self.args = args
        self.state = state
        self.feedback = feedback
        self.script = Path(script)
        self.protocol = atari.protocol_for(args)
        self.model = state.get("average", state["agent"])
        self.device = next(self.model.parameters()).device
        self.replays = [part for part in state.values() if isinstance(part, ReplayBuffer)]
        name = f"{self.protocol.game}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.path = Path(args.resume or args.run_dir or f"runs/{name}").expanduser()
        self.folder = RunFolder(self.path)

        self.step = 0  # of all environments together, those just sent included
        self.updates = 0  # the script counts these
        self.epsilon = math.nan  # and sets this, for its chart
        self.seconds = 0.0  # of training, over all starts
        self.games: list[Record] = []
        self.evaluations: list[Record] = []
        self.stop_asked = False

    # ---- What the script calls
    def __enter__(self) -> Self:
        with ExitStack() as self.cleanup:
            self._open()
            self.cleanup = self.cleanup.pop_all()
        return self

    @property
    def obs(self) -> np.ndarray:  # (E, 4, 84, 84) uint8
        return self.envs.obs

    def send(self, actions: np.ndarray) -> None:
        self.envs.send(actions)
        self.step += len(actions)

    def recv(self) -> atari.Step:
        outcome = self.envs.recv()
        self.seconds = time.monotonic() - self.origin
        for game in outcome.games:
            self._record(game)
        return outcome

    def steps(self) -> Iterator[int]:
        """The number of steps so far, until there are enough. Ctrl-C saves the run and ends it here."""
        if self.was_complete:
            return
        self.origin = time.monotonic() - self.seconds
        self.saved_at = self.seconds
        self.logged_updates = self.updates
        self._evaluate_on_the_way()  # if a stop cut it short
        while self.step < self.args.total_timesteps:
            self.next_evaluation = next(step for step in self.evaluation_steps if step > self.step)
            yield self.step
            self._after_step()

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind:
            self.cleanup.__exit__(kind, *details)
            return
        with self.cleanup:
            if not self.was_complete:
                self._finish()

    # ---- The start
    def _open(self) -> None:
        args, folder = self.args, self.folder
        stored = folder.config() if args.resume else None
        self.was_complete = bool(stored and folder.is_complete and args.total_timesteps <= folder.result()["steps"])
        if self.was_complete:
            command.say(f"{self.path} is already complete: a larger --total-timesteps trains it further")
            self._start_games()  # the script still asks for `obs`
            return

        self._refuse_what_cannot_work()
        self.cleanup.enter_context(folder.lock())
        self._refuse_a_folder_in_use()  # again, now that no other run can be starting there
        self.cleanup.enter_context(command.on_stop(self._ask_to_stop))
        if stored and (checkpoint := folder.checkpoint()):
            self._restore(checkpoint)
        self._write_first_files(stored)
        self.cleanup.push(self._say_how_to_carry_on)

        self._start_games()
        self.evaluation_steps = evaluation_steps(self.about["args"])
        command.say(f"{self.protocol}")
        command.say("parameters: " + ", ".join(f"{part} {n:,}" for part, n in self.about["parameters"].items()))
        self.logs = self.cleanup.enter_context(Logs(self.path, args, self.about["id"], self.step))
        self.logs.say(f"training on {self.device} from step {self.step:,} in {self.path}")

    def _start_games(self) -> None:
        seeds = atari.game_seeds((self.args.seed, 0, self.step), self.args.num_envs)
        self.envs = atari.Atari(self.protocol, seeds, self.args.threads or hardware.cores())

    def _refuse_what_cannot_work(self) -> None:
        self._refuse_a_folder_in_use()
        parts.check(self.state)
        models.outputs(models.as_loaded(self.model, self.model.state_dict()))  # every save needs these
        for replay in self.replays:
            replay.check_disk(self.folder.checkpoint_folder, other_bytes=24 * models.sizes(self.model)["total"])

    def _refuse_a_folder_in_use(self) -> None:
        if not self.args.resume and any(self.path.glob("[!.]*")):
            raise InputError(f"{self.path} is not empty: use another --run-dir, or --resume")

    def _restore(self, checkpoint: Record) -> None:
        parts.restore(self.state, checkpoint["parts"], self.folder.checkpoint_folder)
        if checkpoint["step"] < self.args.total_timesteps and not all(replay.count for replay in self.replays):
            raise InputError(
                f"{self.path} kept no replay, so it cannot train further: start a new run with --init-from"
            )
        self.step = checkpoint["step"]
        self.updates = checkpoint["updates"]
        self.seconds = checkpoint["seconds"]
        self.games = checkpoint["games"]
        self.evaluations = [past for past in self.folder.evaluations() if past["frames"] <= self.frames]
        torch.set_rng_state(checkpoint["torch_rng"])
        if self.device.type == "cuda":
            torch.cuda.set_rng_state_all(checkpoint["cuda_rng"])

    def _write_first_files(self, stored: Record | None) -> None:
        self.about: Record = {
            "format": FORMAT,
            "script": self.script.name,
            "args": flags.as_stored(self.args),
            "protocol": asdict(self.protocol),
            "num_actions": len(atari.action_names(self.protocol)),
            "parameters": models.sizes(self.model),
            "id": stored["id"] if stored else os.urandom(8).hex(),
        }
        origin = {
            "commit": provenance.commit(self.script.parent),
            "versions": provenance.versions(),
            "hardware": hardware.describe(self.device, getattr(self.state["agent"].encoder, "bf16", False)),
        }
        if stored:  # such flags hold for one start
            self.about["args"] |= {name: value for name, value in stored["args"].items() if name in OPERATIONAL}
        if stored and self.step:
            self._drop_evaluation_under_way(stored["implied"] | stored["args"])
            origin = {key: stored.get(key) for key in origin}  # of the first start that trained
        if self.folder.is_complete:
            self.folder.reopen()
        self.folder.write_config(self.about | origin)
        self.folder.write_script(self.script, self.script.read_bytes())
        self.folder.write_evaluations(self.evaluations)
        self.folder.write_games(self.games)

    def _drop_evaluation_under_way(self, earlier: Record) -> None:
        """An extension cannot add one whose average should have begun already."""
        args, planned = self.about["args"], evaluation_steps(earlier)
        for step in set(evaluation_steps(args)[:-1]) - set(planned):
            if self.step < step < self.step + args["average_steps"]:
                args["eval_frames"] = [frames for frames in args["eval_frames"] if frames // atari.FRAME_SKIP != step]

    # ---- Between steps
    @property
    def frames(self) -> int:
        return self.step * atari.FRAME_SKIP

    def _record(self, game: atari.Game) -> None:
        step = self.step - self.args.num_envs + game.env + 1
        record = {
            "step": step,
            "frames": step * atari.FRAME_SKIP,
            "seconds": round(self.seconds, 2),
            "return": game.score,
            "length": game.length,
            "truncated": game.truncated,
        }
        self.games.append(record)
        self.folder.add_game(record)
        self.logs.writer.add_scalar("charts/episodic_return", game.score, step)
        self.logs.writer.add_scalar("charts/episodic_length", game.length, step)

    def _after_step(self) -> None:
        stopping = self.stop_asked
        last = self.step >= self.args.total_timesteps
        scores = [game["return"] for game in self.games[-20:]]
        self.logs.show(self.step, self.seconds, f"score {fmean(scores):,.1f}" if scores else "", last)
        if self.updates - self.logged_updates >= LOG_UPDATES:
            self._chart()
        evaluating = self.step >= self.next_evaluation  # after a save, so that a report may count it
        if stopping or evaluating or self.seconds - self.saved_at >= self.args.checkpoint_seconds:
            self._save()
        if stopping:
            raise KeyboardInterrupt
        if evaluating:
            self._evaluate_on_the_way()

    def _chart(self) -> None:
        means = self.logs.take_means()
        weights = self.state["agent"].parameters()
        if not (math.isfinite(means.get("loss", 0)) and all(p.isfinite().all() for p in weights)):
            raise InputError(f"the loss stopped being finite by step {self.step:,}: try a lower --learning-rate")
        for name, mean in means.items():
            self.logs.writer.add_scalar(f"losses/{name}", mean, self.step)
        self.logs.writer.add_scalar("charts/epsilon", self.epsilon, self.step)
        self.logs.writer.add_scalar("charts/SPS", self.step / self.seconds, self.step)
        self.logged_updates = self.updates

    def _save(self) -> None:
        if self.updates > self.logged_updates:
            self._chart()
        self.logs.writer.flush()
        if self.step >= self.args.total_timesteps and not self.args.keep_replay:
            for replay in self.replays:
                replay.clear()
        states, screen_files = parts.save(self.state, self.folder.checkpoint_folder)
        newest = models.as_loaded(self.model, self.state["agent"].state_dict())
        checkpoint = {
            "step": self.step,
            "updates": self.updates,
            "seconds": self.seconds,
            "games": self.games,
            "torch_rng": torch.get_rng_state(),
            "cuda_rng": [torch.cuda.get_rng_state()] if self.device.type == "cuda" else [],
            "model": models.record(newest, self.about, self.step),
            "parts": states,
        }
        self.folder.write_checkpoint(checkpoint, screen_files)
        self.saved_at = time.monotonic() - self.origin

    def _evaluate_on_the_way(self) -> None:
        due = any(self.step - self.args.num_envs < step <= self.step for step in self.evaluation_steps[:-1])
        done = any(past["frames"] == self.frames for past in self.evaluations)
        if due and not done and self.step < self.args.total_timesteps:
            began = time.monotonic()
            self._evaluate(models.as_loaded(self.model, self.model.state_dict()))
            self.origin += time.monotonic() - began  # it is no part of the training's time

    def _evaluate(self, agent: Any) -> list[atari.Playthrough]:
        episodes = self.args.eval_episodes
        games, found = models.evaluate(
            agent, self.protocol, episodes, self.args, self.feedback, lambda: self.stop_asked
        )
        if games:
            self.evaluations = [past for past in self.evaluations if past["frames"] < self.frames]
            self.evaluations.append({"frames": self.frames, "seconds": self.seconds} | found)
            self.folder.write_evaluations(self.evaluations)
            self.logs.writer.add_scalar("eval/mean_return", fmean(found["returns"]), self.step)
            if found["calibration"]:
                self.logs.writer.add_scalar("eval/crps", found["calibration"]["crps"], self.step)
            self.logs.say(
                f"evaluation at {self.frames:,} frames: mean score {fmean(found['returns']):,.1f} "
                f"over {episodes} games, of which {sum(found['capped'])} hit the frame cap"
            )
        return games

    # ---- The end
    def _finish(self) -> None:
        self.logs.bar.close()
        agent = models.as_loaded(self.model, self.model.state_dict())
        self.folder.write_model(models.record(agent, self.about, self.step))
        played = self._evaluate(agent)
        for episode, game in enumerate(played):
            self.logs.writer.add_scalar("eval/episodic_return", game.score, self.step + 1 + episode)
        self.logs.writer.flush()
        if self.args.capture_video:
            video.write(self.path / "video.mp4", atari.screens(self.protocol, played[0]))
        late = [game["return"] for game in late_games(self.games, self.frames)]
        result = {
            "game": self.protocol.game,
            "seed": self.about["args"]["seed"],
            "steps": self.step,
            "frames": self.frames,
            "updates": self.updates,
            "wall_seconds": self.seconds,
            "steps_per_second": self.step / self.seconds,
            "parameters": self.about["parameters"],
            "train_return": fmean(late) if late else None,
            "eval_returns": [game.score for game in played],
            "eval_capped": [game.truncated for game in played],
            "eval_truncated": sum(game.truncated for game in played),
        }
        self.folder.write_result(result)

    def _ask_to_stop(self, *_: Any) -> None:
        self.stop_asked = True

    def _say_how_to_carry_on(self, kind: type[BaseException] | None, *_: Any) -> None:
        if kind and issubclass(kind, KeyboardInterrupt | OSError):
            program = sys.argv[0]
            if Path(program).stem.replace("-", "_") != self.script.stem.replace("-", "_"):  # called from Python
                program = str(self.script)
            words = ["python"] * program.endswith(".py") + [program, "--resume", str(self.path)]
            command.say(f"\nstopped; to carry on: {shlex.join(words)}")


def evaluation_steps(args: Record) -> list[int]:
    """Those of `--eval-frames`, and the last. The weights are averaged before each, so those spans may not overlap."""
    steps = [args["total_timesteps"]]
    for step in sorted({frames // atari.FRAME_SKIP for frames in args["eval_frames"]}, reverse=True):
        learned = step >= args["learning_starts"] + args["train_frequency"]
        if args["eval_episodes"] and learned and step + max(args["average_steps"], args["num_envs"]) <= steps[0]:
            steps.insert(0, step)
    return steps
