"""`python -m iccl_jax` is the `iccl` command."""

import sys

from iccl_jax._src.commands.main import main

if __name__ == "__main__":
    sys.exit(main())
