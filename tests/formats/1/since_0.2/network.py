from flax import nnx


class Sums(nnx.Module):
    def __init__(self, width, *, rngs):
        self.linear = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, stream):
        return stream + self.linear(stream).cumsum(axis=1)
