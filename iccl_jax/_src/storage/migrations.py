"""What a stored run really did, for the settings that are newer than its manifest.

Only settings whose default today differs from that are listed.
"""

from collections.abc import Mapping
from typing import Any

_EARLIER_VALUES: Mapping[str, Mapping[str, Any]] = {
    "train": {"margin": 0, "variant": "long_memory"},
}


def migrated(manifest: Mapping[str, Any]) -> dict[str, Any]:
    settings = {**_EARLIER_VALUES.get(manifest["kind"], {}), **manifest["settings"]}
    if manifest["kind"] == "train":
        settings.pop("size", None)  # It was always null: layers, heads and width say it.
    if manifest["kind"] == "sweep":
        # Models were measured in the predictor's layout.
        layouts = dict.fromkeys(settings.get("model", ()), settings.get("past_queries", "zero"))
        settings.setdefault("model_past_queries", layouts)
    return {**manifest, "settings": settings}
