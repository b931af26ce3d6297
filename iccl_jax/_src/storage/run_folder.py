"""A command's output folder: its lock, its manifest, what may change on a resume, and what is
finished.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import Settings, as_json
from iccl_jax._src.storage import files


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """The folder of one run of `iccl <kind>`."""

    path: Path
    kind: str

    @property
    def has_begun(self) -> bool:
        return (self.path / files.MANIFEST).exists()

    def manifest(self) -> dict[str, Any]:
        return files.read_manifest(self.path, self.kind)

    def settings(self, settings_class: type[Settings]) -> Settings | None:
        """Returns the settings that it was begun with, if it was."""
        return (
            files.stored_settings(self.path, self.manifest(), settings_class)
            if self.has_begun
            else None
        )

    def changes(self, settings: object) -> dict[str, str]:
        """Returns each setting in which the run that it has begun differs, with that difference in
        words.
        """
        return files.changed_settings(self.path, self.manifest(), settings)

    @contextlib.contextmanager
    def claimed(
        self,
        settings: object,
        *,
        may_change: Collection[str] = (),
        inputs: Mapping[str, str] | None = None,
        **facts: Any,
    ) -> Iterator[None]:
        """Locks the folder, and begins a run in it or goes on with the same one.

        Args:
            settings: A frozen dataclass. A run that was begun with others is refused.
            may_change: The settings that may differ all the same.
            inputs: The fingerprints of whatever else must be the same, such as a model's weights.
            facts: What the manifest of a new run says beside these.
        """
        with files.owned_folder(self.path, self.kind) as earlier:
            if earlier is None:
                facts |= {"inputs": inputs} if inputs else {}
                files.write_manifest(self.path, self.kind, as_json(settings), **facts)
            else:
                if inputs and "inputs" not in earlier:
                    raise InputError(
                        f"{self.path} holds the results of an earlier version. Use another `out`."
                    )
                self.require_same(settings, may_change)
                for name, fingerprint in (inputs or {}).items():
                    if earlier["inputs"].get(name) != fingerprint:
                        remedy = "Restore it, or use another `out`."
                        raise InputError(
                            f"{name} has changed since {self.path} was begun. {remedy}"
                        )
            yield

    def require_same(self, settings: object, may_change: Collection[str] = ()) -> None:
        if fixed := [
            change for name, change in self.changes(settings).items() if name not in may_change
        ]:
            raise InputError(
                f"{self.path} was begun with other settings: {'; '.join(fixed)}. Restore them, or "
                "use another `out`."
            )

    def record(self, **facts: Any) -> None:
        """Adds to the manifest of a folder that is claimed."""
        files.write_json(self.path / files.MANIFEST, self.manifest() | facts)

    def finished_parts(self) -> set[str]:
        return set(self.manifest().get("finished", ()))

    def mark_finished(self, parts: Iterable[str]) -> None:
        """Call it once those parts' files are whole."""
        self.record(finished=sorted({*self.finished_parts(), *parts}))
