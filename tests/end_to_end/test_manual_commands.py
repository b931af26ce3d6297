"""The commands on each command's page run, at a small size and on stand-ins for a user's files."""

import re
import shlex
import shutil

import examples
import numpy as np
import pandas as pd
import pytest
from support import ROOT, iccl_command, write_haystack

import iccl_jax as iccl
from iccl_jax._src.commands.main import study_main

# Fitting a surrogate takes longer than optimising its program.
PLANNING = pytest.param("planning", marks=pytest.mark.optimized)
PAGES = ["report", "training", "evaluating", "sweeps", PLANNING]
TEXT_PAGES = ["language_models", "prompt_search"]
# The last value of a flag counts, so these follow the manual's own.
SMALLER = {
    "reproduce": ["--only=order", "--num_prompts=32", "--num_probes=1"],
    "train": ["--steps=2", "--batch_size=2"],
    "evaluate": ["--num_prompts=32", "--num_probes=1"],
    "llm": ["--queries=4", "--draws=2", "--max_new_tokens=2"],
    "prompt": ["--queries=4", "--search_tokens=60000", "--max_new_tokens=1"],
}
CANNOT_TELL = 4


def commands(page):
    return [shlex.split(line) for line in examples.shell_lines(ROOT / "docs" / f"{page}.md")]


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(3, 5))
    np.savetxt(folder / "tasks.csv", weights, delimiter=",")
    xs = rng.normal(size=(120, 5))
    tasks = np.repeat(range(3), 40)
    rows = pd.DataFrame(xs).add_prefix("x")
    rows = rows.assign(task=[f"task {n}" for n in tasks], y=np.sum(xs * weights[tasks], axis=1))
    for name in ("examples.csv", "table.csv"):
        rows.to_csv(folder / name, index=False)
    tiny = iccl.TrainSettings(
        dims=5, points=130, noise_std=0.1, layers=1, width=8, steps=2, batch_size=2
    )
    iccl.train_seeds(folder / "runs/seeds", tiny, range(2))
    for name in ("mine", "standard"):
        shutil.copytree(folder / "runs/seeds/seed_0", folder / "runs" / name)
    shutil.copytree(ROOT / "experiments/flags", folder / "experiments/flags")
    return folder


@pytest.mark.long
@pytest.mark.parametrize("page", PAGES)
def test_the_commands_on_numbers(page, users_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path / "user"))
    assert commands(page)
    for program, name, *flags in commands(page):
        if program == "python":
            study = re.fullmatch(r"experiments/(\w+)\.py", name)[1]
            monkeypatch.setattr("sys.argv", [name, *flags, "--num_prompts=32"])
            assert study_main(study) == 0
        else:
            assert iccl_command(name, *flags, *SMALLER.get(name, ())) == 0, flags


@pytest.mark.long
@pytest.mark.parametrize("page", TEXT_PAGES)
def test_the_commands_on_texts(page, tiny_language_model, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "iccl_jax/text_tasks", tmp_path, dirs_exist_ok=True)
    shutil.copy("demo.toml", "tasks.toml")
    write_haystack(tmp_path / "task_haystack", 4)
    server.models = ["served"]
    assert commands(page)
    for _, name, *flags in commands(page):
        stand_ins = [f"--model={tiny_language_model}"]
        if any(flag.startswith("--server") for flag in flags):
            stand_ins = [f"--server={server.address}"]
        is_gate = any(flag.startswith("--max_drop") for flag in flags)
        expected = CANNOT_TELL if is_gate else 0
        assert iccl_command(name, *flags, *SMALLER[name], *stand_ins) == expected, flags
