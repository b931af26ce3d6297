"""A language-model run's manifest: what must be the same when it resumes, and what the first release left."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.pytrees import short_hash
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.llm import journal
from iccl_jax._src.llm.backends.backend import Backend
from iccl_jax._src.llm.data.tasks import TaskFile
from iccl_jax._src.llm.experiment import local_backend
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings, StoredLLMSettings
from iccl_jax._src.storage import files

KIND = "llm"
_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".txt", ".jinja")
_NOT_STORED = ("tasks", "max_drop", "accept_chat_wrapping")
# A manifest without these keys is the first release's, which chose other queries, and three draws by default.
_SAMPLING, _FIRST_DEFAULT_DRAWS = 2, 3


def _model_fingerprint(name: str) -> str:
    """A hub model's revision, or a digest of a folder's files."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return Path(optional_module("transformers", "llm").utils.cached_file(name, "config.json")).parent.name
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.suffix in _MODEL_FILES):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def model_identity(settings: LLMSettings, runtime: LLMRuntime, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored settings that say which model answers, where the flags leave that open."""
    if not settings.server:
        dtype = local_backend().chosen_dtype(settings, runtime)
        return {"dtype": dtype, "model_fingerprint": _model_fingerprint(settings.model)}
    return {} if settings.names_model else {"model": earlier["settings"].get("model", settings.model)}


@dataclasses.dataclass
class Served:
    """What a run has found out about its back end."""

    folder: Path
    model: str | None
    caveats: list[str]

    def has_news(self, backend: Backend) -> bool:
        """Refuses another model than the run began with, and keeps whatever else is new."""
        if self.model not in (None, backend.served_model):
            raise InputError(
                f"{self.folder} was begun with the model {self.model}, but the server now runs "
                f"{backend.served_model}. Serve the first again, or use another --out."
            )
        new, is_first = [one for one in backend.caveats if one not in self.caveats], self.model != backend.served_model
        for caveat in new:
            note(f"warning: {caveat}")
        self.model, self.caveats = backend.served_model, self.caveats + new
        return bool(new) or is_first

    def name(self, settings: LLMSettings) -> str:
        return self.model or (settings.model if settings.names_model else "the server's model")


def data_fingerprint(task_file: TaskFile) -> str:
    """Covers all that prompts are made from. Keywords, patterns and metrics only grade, so they may change."""
    tasks = [
        [task.name, vars(task.form), task.instruction, task.examples, task.queries, task.fixed_draws]
        + [rows.examples for rows in (task.train, task.test) if rows]
        # Without a pattern, free text is generated only up to its first line break.
        + (["whole replies"] if task.pattern is not None and not task.words else [])
        for task in task_file.tasks
    ]
    return short_hash(json.dumps([vars(task_file.template), tasks]).encode())


def _first_data_fingerprint(task_file: TaskFile) -> str:
    """The first release's recipe, which must never change."""
    template = {name: value for name, value in vars(task_file.template).items() if name != "between_tasks"}
    tasks = [
        {
            "name": task.name,
            "words": task.words,
            "train": [row[:2] for row in task.train.examples],
            "test": task.test and [row[:2] for row in task.test.examples],
            "instruction": task.instruction,
            "examples": task.examples,
        }
        for task in task_file.tasks
    ]
    return short_hash(json.dumps([template, *tasks]).encode())


def _earlier_manifest(folder: Path) -> dict[str, Any] | None:
    """A run that has no answer yet binds nobody."""
    has_answers = (folder / files.MANIFEST).is_file() and any(journal.read(folder))
    return files.read_manifest(folder, KIND) if has_answers else None


def is_finished_by_first_release(folder: Path) -> bool:
    manifest = _earlier_manifest(folder)
    has_results = all((folder / name).exists() for name in ("outcomes.nc", "summary.csv"))
    return manifest is not None and "sampling" not in manifest and has_results


def with_stored_defaults(folder: Path, settings: LLMSettings) -> LLMSettings:
    """A run that began under another default for `draws` keeps its own."""
    manifest = _earlier_manifest(folder) or {"settings": {}}
    default = manifest.get("default_draws", _FIRST_DEFAULT_DRAWS)
    if settings.draws == LLMSettings.draws != default == manifest["settings"].get("draws"):
        note(f"{folder} keeps the {default} draws that were the default when it began. For more, use another --out.")
        return dataclasses.replace(settings, draws=default)
    return settings


class RunFolder:
    """Checks a locked folder against the settings, the data and the model, and keeps its manifest."""

    def __init__(self, folder: Path, settings: LLMSettings, runtime: LLMRuntime, task_file: TaskFile) -> None:
        self._folder, self._settings, self._earlier = folder, settings, _earlier_manifest(folder)
        earlier = self._earlier or {"settings": {}, "sampling": _SAMPLING, "default_draws": LLMSettings.draws}
        is_first_release = "sampling" not in earlier
        is_finished = is_finished_by_first_release(folder)
        stored = {name: value for name, value in vars(settings).items() if name not in _NOT_STORED}
        stored |= model_identity(settings, runtime, earlier)
        self._identity = StoredLLMSettings(**stored, data_fingerprint=data_fingerprint(task_file))
        if self._earlier:
            # Answers are found by their prompts, so a stopped run of the first release may read its data anew.
            fingerprint = self._identity.data_fingerprint
            if is_first_release:
                then = earlier["settings"].get("data_fingerprint")
                fingerprint = _first_data_fingerprint(task_file) if is_finished else then
            files.require_same_settings(
                folder, earlier, dataclasses.replace(self._identity, data_fingerprint=fingerprint)
            )
        self._default_draws = earlier.get("default_draws", _FIRST_DEFAULT_DRAWS)
        self.served = Served(folder, earlier.get("served_model"), earlier.get("caveats", []))
        if not is_finished:
            self._write()

    @property
    def model(self) -> str:
        return self.served.name(self._settings)

    @property
    def shown_settings(self) -> Mapping[str, Any]:
        shown = {name: value for name, value in as_json(self._identity).items() if name not in _NOT_STORED}
        return shown if self._settings.names_model else shown | {"model": self.model}

    def _write(self) -> None:
        more = {"sampling": _SAMPLING, "default_draws": self._default_draws, "caveats": self.served.caveats}
        more |= {"served_model": self.served.model} if self._settings.server else {}
        files.write_manifest(self._folder, KIND, self.shown_settings, tasks=self._settings.tasks, **more)

    def check_backend(self, backend: Backend) -> None:
        if self.served.has_news(backend):
            self._write()
