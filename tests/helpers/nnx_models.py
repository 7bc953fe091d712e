"""An NNX model as a user would write it."""

from flax import nnx


class NnxModel(nnx.Module):
    """It has batch statistics, dropout, a list with integer keys, and a dict with a decimal string as a key."""

    def __init__(self, width=4, depth=2, *, rngs):
        self.convs = nnx.List(
            [nnx.Conv(width if index else 3, width, (3, 3), rngs=rngs) for index in range(depth)]
        )
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.heads = nnx.Dict({"0": nnx.Linear(width, 1, rngs=rngs)})

    def __call__(self, images):
        x = images
        for conv in self.convs:
            x = conv(x)
        return self.heads["0"](self.dropout(nnx.relu(self.norm(x))))


class NnxModelWithoutDefault(nnx.Module):
    def __init__(self, width, *, rngs):
        self.head = nnx.Linear(3, width, rngs=rngs)
