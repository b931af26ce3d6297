"""Products at full precision: by default a GPU multiplies float32 as TF32, and a TPU as bfloat16."""

import functools

import jax.numpy as jnp

matmul = functools.partial(jnp.matmul, precision="highest")
einsum = functools.partial(jnp.einsum, precision="highest")
