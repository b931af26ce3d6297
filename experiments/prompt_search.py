"""Whether `iccl prompt` works: what its prompts gain on queries that it never saw."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("prompt_search"))
