"""Whether `iccl prompt` works: how well a few orders predict the rest, and what its prompts gain."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("prompt_search"))
