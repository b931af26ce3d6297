"""Task Haystack (Xu, Ye and Ren 2024) on a language model.

It needs their data, as --haystack_tasks.
"""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("task_haystack"))
