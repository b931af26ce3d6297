"""Where the error peaks, at d = 5 and d = 20. It trains the smaller model."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("error_peak"))
