import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from playwright.sync_api import sync_playwright
from support import ROOT, assert_within_errors, iccl_command, refusal

from iccl_jax._src.commands import reproduce
from iccl_jax._src.report import claims
from iccl_jax._src.studies.catalog import STUDIES


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    flags = ["--num_prompts=64", "--examples=1,3,9,20", "--degrees=0,45,90"]
    assert iccl_command("reproduce", f"--out={folder}", *flags) == 0
    return folder


def test_every_study_writes_its_files_and_the_page_stands_alone(report):
    for name in STUDIES:
        assert all(
            (report / f"{name}.{extension}").stat().st_size
            for extension in ("nc", "csv", "png", "pdf")
        )
    links = re.findall(r'(?:src|href)="(.)', (report / "index.html").read_text())
    assert set(links) == {"#", "d"}
    assert {"format_version", "settings", "seed", "versions"} <= json.loads(
        (report / "manifest.json").read_text()
    ).keys()


def test_claims(report):
    found = json.loads((report / "claims.json").read_text())
    verdicts = {(claim["id"], claim["learner"]): claim["verdict"] for claim in found}
    assert len(verdicts) == len(found)
    assert all(claim["evidence"] and claim["statement"] and claim["source"] for claim in found)
    assert (
        verdicts["negative_transfer", "theory"]
        == verdicts["earlier_tasks_forget_more", "theory"]
        == "holds"
    )
    assert (
        verdicts["similar_tasks_amplify_forgetting", "theory"]
        == verdicts["error_peak", "theory"]
        == "fails"
    )
    assert verdicts["model_sizes_agree", "gpt2"] == "inconclusive"


@pytest.mark.parametrize("name", ["context_length", "order", "train_length"])
def test_the_simulated_layer_lands_on_the_theory(report, name):
    dataset = xr.load_dataset(report / f"{name}.nc")
    layer = dataset.sel(learner="attention")
    theory = dataset.sel(learner="theory")
    assert_within_errors(
        layer.generalization, layer.generalization_se, theory.generalization, sigmas=6
    )
    table = pd.read_csv(report / f"{name}.csv").query(
        "quantity == 'generalization' and learner == 'theory'"
    )
    np.testing.assert_allclose(table.value.sum(), theory.generalization.sum(), rtol=1e-5)


@pytest.mark.parametrize(
    ("contrast", "verdict"),
    [
        (1.0, "holds"),
        (0.0, "fails"),
        (np.nan, "inconclusive"),
        ([1, -1] * 16, "inconclusive"),
        ([2, 0] * 16, "holds"),
        ([-2, 0] * 16, "fails"),
        ([1, 1.5, 2], "inconclusive"),
    ],
)
def test_verdicts_follow_the_standard_error(contrast, verdict):
    assert (
        claims.Statement("id", "text", "source")
        .judge("learner", {"sure": 5.0, "other": contrast})
        .verdict
        == verdict
    )


def test_a_short_model_drops_what_does_not_fit(tmp_path, small_runs, capsys):
    flags = [
        "reproduce",
        f"--model={small_runs[0]}",
        f"--out={tmp_path}",
        "--num_prompts=32",
        "--only=model_size",
    ]
    assert iccl_command(*flags) == 0
    assert "Dropped M = 2, 3" in capsys.readouterr().err
    longer = tmp_path / "longer"
    assert (
        iccl_command(
            *flags, f"--out={longer}", "--allow_longer", f"--standard_model={small_runs[1]}"
        )
        == 0
    )
    assert xr.load_dataset(longer / "model_size.nc").examples.values.tolist() == [1, 2]
    assert "relative error" in json.loads((longer / "claims.json").read_text())[0]["evidence"]


def test_evaluate_groups_seeds_and_keeps_names_as_text(tmp_path, small_runs, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1<b>", "$x^$"]
    for folder, name in zip(small_runs, names, strict=True):
        shutil.copytree(folder, name)
    assert (
        iccl_command(
            "evaluate",
            f"--model={','.join(names)}",
            "--out=out",
            "--num_tasks=2",
            "--num_prompts=32",
        )
        == 0
    )
    dataset = xr.load_dataset("out/sequences_labelled.nc")
    assert dataset.examples.values.tolist() == [1, 2, 3, 5]
    group = dataset.isel(learner=0)
    runs = dataset.generalization_by_run
    np.testing.assert_allclose(group.generalization, runs.mean("run"))
    np.testing.assert_allclose(group.generalization_seed_std, runs.std("run", ddof=1))
    assert "=1+1&lt;b&gt;" in (tmp_path / "out" / "index.html").read_text()
    assert not pd.read_csv("out/single_task.csv").learner.dropna().str.startswith("=").any()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--only=figure9", "figure9"),
        ("--model=nowhere", "nowhere"),
        ("--colour=red", "--colour"),
        ("--examples=3:1", "--examples"),
        ("--seed=-1", "seed"),
        ("--degrees=170", "degrees"),
        ("--train_length=nan", "--train_length"),
    ],
)
def test_mistakes_exit_2_before_anything_is_written(tmp_path, capsys, flag, cause):
    assert cause in refusal(capsys, "reproduce", f"--out={tmp_path / 'out'}", flag)
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_files_keeps_them(tmp_path, capsys):
    (tmp_path / "index.html").write_text("mine")
    assert "other files" in refusal(capsys, "reproduce", f"--out={tmp_path}")
    assert (tmp_path / "index.html").read_text() == "mine"


@pytest.mark.parametrize("name", STUDIES)
def test_each_study_has_a_binary_whose_flagfile_parses(name, monkeypatch):
    calls = []
    monkeypatch.setattr(reproduce, "_report", lambda *arguments: calls.append(arguments))
    assert f'"{name}"' in (ROOT / "experiments" / f"{name}.py").read_text()
    reproduce.run_study(
        name, [f"--flagfile={path}" for path in ROOT.glob(f"experiments/flags/{name}.flags")]
    )
    assert calls[0][1].rerun_recorded
    assert calls[0][2] == [name]


def test_pdfs_embed_truetype_fonts(report):
    content = (report / "order.pdf").read_bytes()
    assert b"/FontFile2" in content
    assert b"/Type3" not in content


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_in_a_browser_without_a_network(report):
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        for width in (1280, 375):
            page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
            requested = []
            page.on("request", lambda request, seen=requested: seen.append(request.url))
            page.goto((report / "index.html").as_uri())
            assert requested == [(report / "index.html").as_uri()]
            assert (
                page.evaluate("[...document.images].filter(image => image.naturalWidth).length")
                == len(STUDIES) + 5
            )
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(
                "[...document.links].every(link => document.querySelector(link.hash))"
            )


def test_the_page_opens_with_findings_and_each_papers_failures_come_first_with_a_reason(report):
    page = (report / "index.html").read_text()
    assert page.index('id="findings"') < page.index('id="contents"') < page.index('id="claims"')
    assert page.count('class="finding"') == 5
    tables = re.findall(r'<table class="claims">(.*?)</table>', page, re.DOTALL)
    assert len(tables) == 3
    for table in tables:
        rows = table.split("<tr>")[1:]
        fails = ["verdict fails" in row for row in rows]
        assert (
            fails
            == sorted(fails, reverse=True)
            == ["would have to be positive" in row for row in rows]
        )
