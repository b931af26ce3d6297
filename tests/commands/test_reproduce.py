import dataclasses
import json

import pytest
from support import iccl_command, refusal

from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.studies.catalog import STUDIES


@pytest.mark.slow
def test_a_stopped_run_keeps_its_studies_says_what_it_lacks_and_goes_on(tmp_path, monkeypatch):
    names = ["one", "other"]
    publish = Exhibit.publish
    published = []
    for name in names:
        monkeypatch.setitem(STUDIES, name, dataclasses.replace(STUDIES["stopping_time"], name=name))

    def stop_at_the_second(study, dataset, folder):
        published.append(study.name)
        if len(published) == 2:
            raise KeyboardInterrupt
        return publish(study, dataset, folder)

    monkeypatch.setattr(Exhibit, "publish", stop_at_the_second)
    command = ["reproduce", f"--out={tmp_path}", f"--only={','.join(names)}"]
    assert iccl_command(*command) == 130
    first, second = published
    page = (tmp_path / "index.html").read_text()
    assert f'id="{first}"' in page
    assert f"It lacks {second}" in page
    assert len(json.loads((tmp_path / "claims.json").read_text())) == 3

    monkeypatch.setitem(STUDIES, first, dataclasses.replace(STUDIES[first], run=None))
    assert iccl_command(*command) == 0
    assert "It lacks" not in (tmp_path / "index.html").read_text()
    assert len(json.loads((tmp_path / "claims.json").read_text())) == 6


@pytest.mark.slow
def test_a_second_study_joins_the_page_and_other_settings_are_refused(tmp_path, capsys):
    assert iccl_command("reproduce", f"--out={tmp_path}", "--only=stopping_time") == 0
    assert iccl_command("reproduce", f"--out={tmp_path}", "--only=input_overlap") == 0
    assert all(
        f'id="{name}"' in (tmp_path / "index.html").read_text()
        for name in ("stopping_time", "input_overlap")
    )
    assert "seed was 0" in refusal(
        capsys, "reproduce", f"--out={tmp_path}", "--only=stopping_time", "--seed=1"
    )
