"""The manual's commands, run as written, with flags added at the end to make them short."""

import re
import shlex
import shutil

import pandas as pd
import pytest
import torch
from helpers import ROOT, edited, source, tiny_flags, tool, with_algorithm

from tools.lib import manual, scripts

SHORT = {
    "toy": ["--updates", 30, "--jobs", 1, "--problem", "point"],
    "eval": ["--episodes", 2],
    "watch": ["--seconds", 1],
    "sweep": ["--games", "Phoenix", "--seeds", 1, "--jobs", 1, *tiny_flags("env_id", total_timesteps=120)],
}


def commands(page):
    text = "".join(re.findall(r"(?s)```bash\n(.*?)```", page.read_text("utf-8"))).replace("\\\n", "")
    found = (shlex.split(line.split("&&")[-1], comments=True) for line in text.splitlines())
    return [words[1:] for words in found if words[:1] == ["python"] and "pytest" not in words]


def tiny_extension(words):
    return ["--total-timesteps", "500"] if "--total-timesteps" in words else []


def follow(page):
    for words in commands(page):
        if words[:2] == ["-m", "tools"]:
            tool(*words[2:], *SHORT.get(words[2], []))
        elif "--resume" in words:
            (script := scripts.load(words[0])).train(scripts.parse_flags(script, words[1:] + tiny_extension(words)))
        else:
            (script := scripts.load(words[0])).train(scripts.parse_flags(script, words[1:] + tiny_flags()))


def test_the_readme(tmp_path, monkeypatch, forked_jobs):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "results" / "models", "results/models")
    follow(ROOT / "README.md")
    assert {"toy.png", "params.png", "Phoenix.mp4"} <= {path.name for path in tmp_path.iterdir()}
    assert {"parameters-1.png", "parameters-1.pdf"} <= {path.name for path in tmp_path.glob("report/*")}
    rows = pd.read_csv("report/runs.csv")[["agent", "frames"]].to_numpy().tolist()
    assert rows == [["c51_atari", 480], ["nfdrl_atari", 1600], ["nfdrl_atari", 2000]]  # before and after the extension


def test_the_forking_page_gives_a_qr_dqn_that_every_tool_takes(tmp_path, monkeypatch, capsys, forked_jobs):
    page = ROOT / "docs" / "forking.md"
    (algorithm,) = re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))
    (tmp_path / "qr_atari.py").write_text(with_algorithm(source("c51_atari.py"), algorithm), "utf-8")
    shutil.copy(ROOT / "c51_atari.py", tmp_path)
    monkeypatch.setattr(scripts, "ROOT", tmp_path)
    monkeypatch.chdir(tmp_path)
    follow(page)
    assert pd.read_csv("report/runs.csv").set_index("agent")["head_parameters"]["qr_atari"] == 145 * 8 * 32
    assert "mean score" in capsys.readouterr().out and (tmp_path / "qr.mp4").exists()


@pytest.mark.parametrize("page", ["cleanrl.md", "nfdrl.md"])
def test_the_commands_for_published_settings_use_the_published_network_and_exploration(page):
    script, *flags = commands(ROOT / "docs" / page)[-1]
    args = scripts.parse_flags(scripts.load(script), flags)
    module = scripts.load(script)
    assert type(module.make_optimizer(module.make_agent(args, 6), args)) is torch.optim.Adam
    assert args.target_network_frequency and not args.tau  # so the target is copied, and does not play
    assert (args.encoder, args.exploration_fraction) == ("nature", {"cleanrl.md": 0.1, "nfdrl.md": 0.2}[page])


def test_the_page_on_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("matplotlib.pyplot.savefig", lambda name: None)
    code = "".join(re.findall(r"(?s)```python\n(.*?)```", source("docs/python.md")))
    exec(
        edited(code, ("total_timesteps=100_000", "total_timesteps=96, learning_starts=32, eval_episodes=0")), page := {}
    )
    assert [line.get_label() for line in page["plt"].gca().lines][:2] == ["NOOP", "FIRE"]
    assert page["values"].shape == (1, 8, 500) and page["env"].lengths[0] == 40


def test_published_tables_are_those_of_the_stored_results():
    tables = manual.all_tables()
    assert all(manual.rebuilt(page, tables) == page.read_text("utf-8") for page in manual.PAGES)


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_flags_exist_and_links_lead_somewhere(page, tmp_path):
    for words in commands(page) if page.name != "forking.md" else []:
        if words[0].endswith(".py"):
            scripts.parse_flags(scripts.load(words[0]), words[1:])
        elif words[1:3] == ["tools", "sweep"]:
            tool(*words[2:], "--dry-run", "--output", tmp_path)
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / link if link else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), f"{link}#{anchor}"


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
