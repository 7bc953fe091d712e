"""Wraps a Flax NNX model as a linen one, with `flax.nnx.bridge`, so that it follows `models.interface`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
from flax import nnx, traverse_util
from jax import Array

from lesion_io.errors import UserError
from mcan_jax import user_code

VariablePath = tuple[Any, ...]


class NnxAdapter(nn.Module):
    """A subclass has a field for each parameter of `nnx_class.__init__`, other than `rngs`."""

    nnx_class: ClassVar[type[nnx.Module]]

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Any:
        def call_module(module: Any) -> Any:
            (module.train if train else module.eval)()
            takes_train = "train" in inspect.signature(module.__call__).parameters
            return module(images, train=train) if takes_train else module(images)

        kwargs = {name: getattr(self, name) for name in _get_init_defaults(self.nnx_class)}
        bridge = nnx.bridge.ToLinen(self.nnx_class, kwargs=kwargs, metadata_fn=None, parent=None)
        rngs = {"params": self.make_rng("params"), "default": self.make_rng("dropout")} if train else {}
        if self.is_initializing():
            rngs = rngs or {"default": self.make_rng("params")}
            outputs, updates = bridge.init_with_output(rngs, nnx_method=call_module)
        else:
            variables = _restore_paths(dict(self.variables), bridge)
            mutable = [name for name in variables if self.is_mutable_collection(name)]
            outputs, updates = bridge.apply(variables, nnx_method=call_module, rngs=rngs, mutable=mutable)
        for collection, modules in _map_paths(_to_strings, dict(updates)).items():
            for name, value in modules.items():
                self.put_variable(collection, name, value)
        return outputs


@functools.cache
def create_linen_class(nnx_class: type[nnx.Module]) -> type[nn.Module]:
    """Returns a linen model whose fields are the parameters of `nnx_class.__init__`."""
    defaults = _get_init_defaults(nnx_class)
    namespace = {
        **defaults,
        "__annotations__": dict.fromkeys(defaults, Any),
        "nnx_class": nnx_class,
        "auxiliary_weights": getattr(nnx_class, "auxiliary_weights", {}),
    }
    return type(nnx_class.__name__, (NnxAdapter,), namespace)


def _get_init_defaults(nnx_class: type[nnx.Module]) -> dict[str, Any]:
    _, *parameters = inspect.signature(nnx_class.__init__).parameters.values()
    # A dataclass rejects a list as a default, and a config stores a tuple.
    defaults = {
        each.name: tuple(each.default) if isinstance(each.default, list) else each.default
        for each in parameters
    }
    has_rngs = defaults.pop("rngs", False) is not False
    if not has_rngs or any(default is inspect.Parameter.empty for default in defaults.values()):
        raise UserError(
            f"{user_code.get_reference(nnx_class)} must define __init__ with a parameter `rngs`, and a default "
            "for each other parameter, which a config can override."
        )
    return defaults


def _to_strings(path: VariablePath) -> VariablePath:
    """The indices of an `nnx.List` are integers, but checkpoints and model files have only string keys."""
    return tuple(map(str, path))


def _restore_paths(variables: dict[str, Any], bridge: nn.Module) -> dict[str, Any]:
    """Inverts `_to_strings`, by the paths that the module has."""
    shapes = jax.eval_shape(lambda: bridge.init({"default": jax.random.key(0)}, nnx_method=lambda _: None))
    paths = {_to_strings(path): path for path in traverse_util.flatten_dict(shapes)}
    return _map_paths(lambda path: paths.get(path, path), variables)


def _map_paths(function: Callable[[VariablePath], VariablePath], tree: dict[str, Any]) -> dict[str, Any]:
    leaves = traverse_util.flatten_dict(tree).items()
    return traverse_util.unflatten_dict({function(path): leaf for path, leaf in leaves})
