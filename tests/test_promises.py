"""Released names, flags and files keep working. To pin additions, run this file as a script."""

import dataclasses
import inspect
import json
import shlex
import shutil
import subprocess
import sys

import matplotlib.figure
import numpy as np
import pytest
import xarray as xr
from support import ROOT, iccl_command, refusal

import iccl_jax as iccl
from iccl_jax._src.cli.main import COMMANDS, command_parser

PINNED, FORMATS = ROOT / "tests" / "interface.txt", sorted((ROOT / "tests" / "formats").iterdir())


def described(name, thing):
    yield name
    if inspect.ismodule(thing) or inspect.isclass(thing):
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        fields += list(getattr(thing, "__annotations__", ())) if inspect.isabstract(thing) else []
        own = [n for n, member in vars(thing).items() if inspect.isfunction(member) or isinstance(member, property)]
        for member in sorted(n for n in getattr(thing, "__all__", {*fields, *own}) if not n.startswith("_")):
            if member in fields:
                yield f"{name}.{member}" + (f"={getattr(thing, member)!r}" if hasattr(thing, member) else "")
            else:
                yield from described(f"{name}.{member}", getattr(thing, member))
    elif inspect.isfunction(thing):
        for index, p in enumerate(inspect.signature(thing).parameters.values()):
            place = "*" if p.kind == p.KEYWORD_ONLY else index
            yield f"{name}({place}: {p.name}{'' if p.default is p.empty else f'={p.default!r}'})"


def interface():
    flags = (
        f"iccl {name} {flag}"
        for name in COMMANDS
        for action in command_parser(name)._actions
        for flag in action.option_strings
    )
    return [*described("iccl", iccl), *flags]


def test_the_interface_is_the_pinned_one():
    assert set(interface()) == set(PINNED.read_text().splitlines())


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example_that_parses(name):
    parser = command_parser(name)
    program, command, *flags = shlex.split(parser.format_help().partition("example:")[2])
    assert (program, command) == ("iccl", name)
    parser.parse_args(flags)


def test_the_closed_forms_and_the_help_load_nothing_heavy():
    script = """
import sys
from iccl_jax._src.cli.main import main
import iccl_jax as iccl
try:
    main(["--help"])
except SystemExit:
    assert "jax" not in sys.modules
iccl.generalization, iccl.linear_tasks, iccl.pooled_least_squares, iccl.two_parameter.flow
iccl.best_order, iccl.sample_errors
assert not {"flax", "orbax", "matplotlib", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_a_stored_run_predicts_as_it_did_and_resumes(stored):
    expected = json.loads((stored / "expected.json").read_text())
    prompt = np.sin(np.arange(8)).reshape(1, 4, 2), np.cos(np.arange(4))[None]
    np.testing.assert_allclose(iccl.load_model(stored / "train")(*prompt), expected["halfway"], atol=1e-5)
    assert iccl_command("train", f"--out={stored / 'train'}", *expected["train_flags"]) == 0
    np.testing.assert_allclose(iccl.load_model(stored / "train")(*prompt), expected["finished"], atol=1e-3)
    tasks = iccl.linear_tasks([[1.0, 1.0], [1.0, -1.0]])
    np.testing.assert_allclose(
        iccl.load_kernel(stored / "kernel.json").generalization(tasks, 3).total, expected["kernel"], rtol=1e-5
    )


def test_a_stored_sweep_and_language_model_run_open_without_new_work(stored, monkeypatch):
    expected = json.loads((stored / "expected.json").read_text())
    swept = iccl.sweep(stored / "sweep", iccl.SweepSettings(num_tasks=2, dims=2, degrees=(30,), examples=(3,)))
    np.testing.assert_allclose(swept.generalization.values.ravel(), expected["sweep"])
    monkeypatch.setattr("iccl_jax._src.llm.experiment.Experiment.backend", None)
    settings = iccl.LLMSettings(**expected["llm_settings"])
    assert iccl.evaluate_llm(stored / "llm", settings).summary.value.tolist() == expected["llm"]


def test_stored_results_are_drawn_again_on_a_users_axes(stored):
    for path, shape in (
        (stored / "stopping_time.nc", 3),
        (stored / "sweep" / "summary.nc", 3),
        (stored / "llm" / "outcomes.nc", 2),
    ):
        axes = matplotlib.figure.Figure().subplots(shape)
        assert iccl.draw(xr.load_dataset(path), axes) is axes[0].figure
        assert all(panel.lines and panel.get_xlabel() and panel.get_ylabel() for panel in axes)


def test_files_of_a_newer_version_are_refused(stored, capsys):
    for path in [*stored.glob("*/manifest.json"), stored / "kernel.json"]:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    for open_it in (lambda: iccl.load_model(stored / "train"), lambda: iccl.load_kernel(stored / "kernel.json")):
        with pytest.raises(ValueError, match="Upgrade"):
            open_it()
    assert "Upgrade" in refusal(capsys, "sweep", f"--out={stored / 'sweep'}")
    with pytest.raises(ValueError, match="Upgrade"):
        iccl.draw(xr.load_dataset(stored / "stopping_time.nc").assign_attrs(format_version=99))


if __name__ == "__main__":
    PINNED.write_text("\n".join(interface()) + "\n")
