"""How well each predictor ranks the orders of four tasks."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("order_ranking"))
