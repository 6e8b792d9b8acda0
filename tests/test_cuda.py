import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import make_agent, python, random_batch, read_json, resume, stop_at, tiny

from utils.graphs import graphed
from utils.replay import ReplayBuffer

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda")


@pytest.mark.parametrize("bf16", [False, True])
def test_captured_acting_and_learning_are_the_eager_ones(script, bf16):
    """With a target that moves and a learning rate that falls."""
    first, batches = make_agent(script, bf16=bf16).to(CUDA), [random_batch(device=CUDA) for _ in range(8)]
    results = []
    for capture in True, False:
        agent, target = copy.deepcopy(first), copy.deepcopy(first).eval()
        optimizer = script.Muon(agent, replace(agent.args, learning_rate=1e-4, adam_eps=1e-4, cuda_graphs=capture))
        move_target = graphed(partial(script.follow, target, agent, 0.5), CUDA, capture)
        act = graphed(partial(script.greedy_actions, agent), CUDA, capture)
        learn = graphed(partial(script.backward, agent, target), CUDA, capture)
        torch.manual_seed(1)
        seen = []
        for batch in batches:
            assert torch.equal(act(batch.obs), script.greedy_actions(agent, batch.obs))
            seen.append(learn(batch).mean().item())
            optimizer.step()
            optimizer.param_groups[0]["lr"] /= 2
            move_target()
        results.append((seen, agent.state_dict()))
    torch.testing.assert_close(*results, rtol=0.02 if bf16 else 1e-3, atol=1e-4)


def test_a_graph_gets_each_new_batch_whole():
    copied = graphed(lambda batch: [part.clone() for part in batch], CUDA, True)
    for _ in range(6):
        batch = random_batch(device=CUDA)._replace(ids=torch.randint(2**40, (8,), device=CUDA))
        torch.testing.assert_close(copied(batch), list(batch), rtol=0, atol=0)


def test_a_replay_above_2_to_the_31_bytes_gives_its_last_screens():
    buffer = ReplayBuffer(320_000, 1, 1, 0.9, CUDA)
    buffer.count = buffer.first = 319_990
    buffer.start(np.full((1, 4, 84, 84), 7, np.uint8))
    assert buffer.frames.is_cuda and buffer.newest_obs()[0, :, 0, 0].tolist() == [0, 0, 0, 7]


def test_the_replay_gives_the_same_batches_wherever_it_lives(monkeypatch):
    buffers = [ReplayBuffer(64, 2, 3, 0.9, device) for device in (torch.device("cpu"), CUDA)]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    buffers.append(ReplayBuffer(64, 2, 3, 0.9, CUDA))
    assert [buffer.frames.is_cuda for buffer in buffers] == [False, True, False]
    frames, batches = np.random.default_rng(0).integers(256, size=(50, 2, 84, 84), dtype=np.uint8), []
    for buffer in buffers:
        buffer.start(frames[0][:, None])
        for screens in frames[1:]:
            buffer.add(np.arange(2), np.ones(2), np.zeros(2, bool), screens)
        batches.append([x.cpu() for x in buffer.transitions(torch.arange(50, 66, device=buffer.home))])
    torch.testing.assert_close(batches[1:], [batches[0]] * 2)


def test_captured_sampling_draws_anew_and_sees_later_steps():
    buffer, screens = ReplayBuffer(64, 2, 3, 0.9, CUDA), np.zeros((2, 84, 84), np.uint8)
    sample = graphed(partial(buffer.sample, 2000), CUDA, True)
    buffer.start(screens[:, None])
    for step in range(1, 20):
        buffer.add(np.arange(2), np.ones(2), np.zeros(2, bool), screens + step)
        batch = sample()
        assert batch.ids.unique().tolist() == list(range(2 * step))
        assert torch.equal(batch.obs[:, -1, 0, 0].long(), batch.ids // 2)
    assert not torch.equal(sample().ids.clone(), sample().ids)


@pytest.mark.parametrize("compile", [False, True])
def test_train_stop_resume_and_evaluate_on_a_cpu(script, tmp_path, monkeypatch, compile):
    stop_at(200, script, tiny(script, tmp_path, cuda=True, compile=compile))
    resume(script, tmp_path)
    assert read_json(tmp_path / "result.json")["updates"] == 20
    assert all(tensor.is_cpu for tensor in torch.load(tmp_path / "model.pt", weights_only=True)["weights"].values())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "mean score" in python("-m", "tools", "eval", tmp_path, "--episodes", 1).stdout
