"""The studies whose results ship with the package."""

import json

import pytest
from support import ROOT, write_haystack

import iccl_jax as iccl
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.studies.catalog import STUDIES
from iccl_jax._src.studies.settings import ReportSettings
from iccl_jax._src.studies.study import RECORDED, Context, recorded

NAMES = sorted(path.stem for path in RECORDED.glob("*.nc"))


@pytest.mark.parametrize("name", NAMES)
def test_the_file_says_how_it_was_made(name):
    made = {
        part: json.loads(recorded(name).attrs[part])
        for part in ("settings", "design", "fingerprints")
    }
    assert made["design"]
    assert made["fingerprints"]
    assert set(made["settings"]) == set(STUDIES[name].flags) >= {"seed"}
    for model, fingerprint in made["fingerprints"].items():
        if model.startswith("iccl:"):
            assert digest(iccl.load_model(model).params) == fingerprint
    if tasks := made["settings"].get("text_tasks"):
        assert (ROOT / "experiments" / tasks).is_file()


@pytest.mark.long
@pytest.mark.parametrize("name", NAMES)
def test_its_code_still_runs(name, tmp_path, request):
    settings = {"rerun_recorded": True, "num_prompts": 32, "num_probes": 1}
    if "language_model" in STUDIES[name].flags or name == "prompt_search":
        settings |= {
            "language_model": request.getfixturevalue("tiny_language_model"),
            "text_tasks": "iccl:demo",
        }
    if name == "task_haystack":
        model = request.getfixturevalue("tiny_language_model")
        tasks = write_haystack(tmp_path / "tasks", 2)
        settings |= {"haystack_model": model, "haystack_tasks": str(tasks)}
    study = STUDIES[name]
    found = study.trial(Context.of(ReportSettings(**settings), tmp_path))
    shipped = recorded(name)
    assert {key: set(found[key].dims) for key in found} == {
        key: set(shipped[key].dims) for key in shipped
    }
    assert len(json.loads(found.attrs["fingerprints"])) > 0


def test_each_run_of_the_resemblance_study_ends_with_its_own_last_step():
    dataset = recorded("resemblance")
    names = json.loads(dataset.attrs["fingerprints"])
    assert len(names) == dataset.sizes["run"]
    assert all(name.endswith(f"step {dataset.step.values[-1]}") for name in names)


def test_claims_about_cues_are_put_only_to_learners_that_see_them():
    judged = {claim.learner for claim in STUDIES["cues"].claims(recorded("cues"))}
    assert judged == {"cued", "cued_ridge", "cued_attention"}


def test_a_search_that_gains_in_one_seed_alone_is_not_shown_to_gain():
    dataset = recorded("prompt_search").isel(learner=[0], seed=[0, 1, 2])
    dataset["score"] = (
        1.0 * ((dataset.prompt == "chosen") & (dataset.seed == 0)) + 0 * dataset.score
    )
    [claim] = STUDIES["prompt_search"].claims(dataset)
    assert claim.verdict == "inconclusive"
