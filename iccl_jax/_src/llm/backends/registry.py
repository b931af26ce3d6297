"""The back ends, and the settings that choose each."""

from collections.abc import Callable

from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.llm.backends.language_model import LanguageModel
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings

# The first that applies is taken. Only its module is imported, as each needs libraries of its own.
_BACKENDS: dict[str, Callable[[LLMSettings], bool]] = {
    "server.ServerModel": lambda settings: settings.server is not None,
    "local.LocalModel": lambda _: True,
}


def language_model(settings: LLMSettings, runtime: LLMRuntime, *, is_chat: bool) -> LanguageModel:
    chosen = next(name for name, applies in _BACKENDS.items() if applies(settings))
    module_name, class_name = chosen.split(".")
    module = optional_module(f"{__package__}.{module_name}", "llm")
    return getattr(module, class_name)(settings, runtime, is_chat=is_chat)
