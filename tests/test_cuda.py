import copy

import numpy as np
import pytest
import torch
from helpers import make_agent, python, random_batch, read_json, tiny
from test_resume import resume, stop_at

from utils.replay import ReplayBuffer

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda")


def test_the_captured_update_is_the_eager_one(script):
    first, batches, results = make_agent(script).to(CUDA), [random_batch(device=CUDA) for _ in range(8)], []
    for wrap in script.cuda_graphed, lambda function: function:
        agent = copy.deepcopy(first)
        optimizer = torch.optim.Adam(agent.parameters(), 1e-4, eps=1e-4, fused=True, capturable=True)
        update, losses = wrap(script.make_update(agent, copy.deepcopy(first), optimizer)), []
        torch.manual_seed(1)
        losses = [update(*batch).item() for batch in batches]
        results.append((losses, agent.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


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
        batches.append([x.cpu() for x in buffer.sample(16, np.random.default_rng(0))])
    torch.testing.assert_close(batches[1:], [batches[0]] * 2)


def test_train_stop_resume_and_evaluate_on_a_cpu(script, tmp_path, monkeypatch):
    stop_at(200, script, tiny(script, tmp_path, cuda=True))
    resume(script, tmp_path)
    assert read_json(tmp_path / "result.json")["updates"] == 20
    assert all(tensor.is_cpu for tensor in torch.load(tmp_path / "model.pt", weights_only=True)["weights"].values())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "mean score" in python("-m", "tools", "eval", tmp_path, "--episodes", 1).stdout
