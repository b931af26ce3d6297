"""A folder of one model's answers. Any setting may change between its runs, but not the model."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.llm import journal, migrations
from iccl_jax._src.llm.answers import AnswerCache
from iccl_jax._src.llm.data.tasks import data_fingerprint
from iccl_jax._src.llm.experiment import Experiment
from iccl_jax._src.storage import files

# The subfolder with the results and the manifest of the last run that was finished.
PREVIOUS = "previous"
# The page is moved last, so it shows that the subfolder is whole.
_PAGE = "index.html"
_RESULTS = (
    *("summary.csv", "outcomes.nc", "prompt.json", "best_prompt_[0-9]*.txt"),
    *(
        f"{figure}.{kind}"
        for figure in ("accuracy", "task_haystack", "comparison")
        for kind in ("png", "pdf")
    ),
    *("accuracy.nc", "accuracy.csv", "accuracy.tex", _PAGE),
)


def _results_in(folder: Path) -> list[Path]:
    return [path for pattern in _RESULTS for path in folder.glob(pattern)]


def retire_results(folder: Path) -> None:
    """Moves the last run's results away, so that none stands beside the next run's manifest."""
    previous = folder / PREVIOUS
    is_finished = any((folder / name).exists() for name in ("outcomes.nc", "prompt.json", _PAGE))
    with files.writing_to(folder):
        if not is_finished:
            for path in _results_in(folder):
                path.unlink()
            return
        if (previous / _PAGE).exists():
            for path in _results_in(previous):
                path.unlink()
        previous.mkdir(exist_ok=True)
        files.write_json(previous / files.MANIFEST, files.read_json(folder / files.MANIFEST))
        for path in _results_in(folder):
            path.replace(previous / path.name)


def earlier_manifest(folder: Path, kind: str) -> dict[str, Any]:
    """Is empty where a folder has no answer yet, as it then binds nobody."""
    has_answers = (folder / files.MANIFEST).is_file() and any(journal.read_all(folder))
    return files.read_manifest(folder, kind) if has_answers else {}


def _identity(folder: Path, experiment: Experiment, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what says which model answers, and refuses another than the folder's."""
    identity = experiment.model.identity()
    now = {name: value for name, value in identity.items() if None not in (value, stored.get(name))}
    now |= {"server": experiment.settings.server} if stored else {}
    changes = [
        f"{name} was {stored[name]!r} and is now {value!r}"
        for name, value in now.items()
        if stored[name] != value
    ]
    if changes:
        raise InputError(
            f"{folder} holds the answers of another model: {'; '.join(changes)}. Restore it, or "
            "use another `out`."
        )
    return {name: value or stored.get(name) for name, value in identity.items()}


class AnswerFolder:
    """Keeps a locked folder's manifest, and all its answers as `cache`."""

    def __init__(
        self,
        path: Path,
        kind: str,
        experiment: Experiment,
        settings: Mapping[str, Any],
        more: Mapping[str, Any],
    ) -> None:
        self.path = path
        self._kind = kind
        self._model = experiment.model
        self._more = {"labels": experiment.task_file.labels, **more}
        earlier = earlier_manifest(path, kind)
        identity = _identity(path, experiment, earlier.get("settings", {}))
        self._settings = {
            **settings,
            **identity,
            "data_fingerprint": data_fingerprint(experiment.task_file),
        }
        self._served_model: str | None = earlier.get("served_model")
        self.caveats: list[str] = earlier.get("caveats", [])
        migrations.upgrade_answers(path, earlier, experiment)
        self.cache = AnswerCache(self._model, journal.read_all(path), self._after_answer)
        retire_results(path)
        self._write_manifest()

    @property
    def model_name(self) -> str:
        """The model that answered, by the name that it gives itself."""
        return self._served_model or self._settings["model"] or "the server's model"

    @property
    def settings(self) -> dict[str, Any]:
        """The settings as the manifest has them."""
        return self._settings | {"model": self._settings["model"] or self._served_model}

    @property
    def shown_settings(self) -> dict[str, Any]:
        """The same for a page."""
        labels = json.dumps(self._more["labels"], ensure_ascii=False)
        return self.settings | {"model": self.model_name, "labels": labels}

    def _write_manifest(self) -> None:
        found = {"served_model": self._served_model, "caveats": self.caveats}
        files.write_manifest(self.path, self._kind, self.settings, **found, **self._more)

    def _after_answer(self) -> None:
        """Refuses another model than the folder's, and keeps whatever else is new."""
        name = self._model.name
        if self._served_model not in (None, name):
            raise InputError(
                f"{self.path} holds the answers of {self._served_model}, but {name} answers now. "
                "Restore the first, or use another `out`."
            )
        new_caveats = [caveat for caveat in self._model.caveats() if caveat not in self.caveats]
        for caveat in new_caveats:
            note(f"warning: {caveat}")
        if new_caveats or self._served_model is None:
            self._served_model = name
            self.caveats = self.caveats + new_caveats
            self._write_manifest()


@contextlib.contextmanager
def answer_folder(
    path: Path, kind: str, experiment: Experiment, settings: Mapping[str, Any], **more: Any
) -> Iterator[AnswerFolder]:
    """Locks a folder for a run with these `settings`. `more` goes into its manifest beside them."""
    with files.owned_folder(path, kind):
        yield AnswerFolder(path, kind, experiment, settings, more)
