"""Do reminders bring a task back to a language model faster than they teach it anew?"""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("language_model_recall"))
