"""Compile a function with XLA, so that it runs on the CPU and its memory can be released.

XLA retains each executable (10 to 40 MB) for the lifetime of the device that ran it, and eager
TensorFlow's devices live until the process exits. Each function therefore runs in a separate
session, which owns its devices and is configured without a GPU.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from skmpg._keras.internals import make_session_callable

_MAX_CACHED_FUNCTIONS = 24

_lock = threading.RLock()
_cache: OrderedDict[Hashable, "CompiledFunction"] = OrderedDict()


class CompiledFunction:
    """A function from arrays to arrays, safe to call from multiple threads.

    The function may capture variables as scratch space, if each call assigns them before it reads
    them.
    """

    def __init__(self, function: Callable[..., Sequence[Any]], specs: list[tf.TensorSpec]) -> None:
        compiled = tf.function(function, jit_compile=True, autograph=False)
        with tf.device("/CPU:0"):
            caller = tf.function(lambda *inputs: compiled(*inputs), autograph=False)
            concrete = caller.get_concrete_function(*specs)
        self._run = _load_into_session(concrete, specs)
        self._dtypes = [spec.dtype.as_numpy_dtype for spec in specs]
        self._lock = threading.Lock() if concrete.variables else nullcontext()

    def __call__(self, *inputs: Any) -> list[np.ndarray]:
        arrays = map(np.asarray, inputs, self._dtypes)
        with self._lock:
            return self._run(*arrays)


def get_compiled_function(key: Hashable, build: Callable[[], CompiledFunction]) -> CompiledFunction:
    """Return the function for ``key`` from the LRU cache, or build it. None is never cached."""
    with _lock:
        function = _cache.pop(key, None) or build()
        if key is not None:
            _cache[key] = function
        if len(_cache) > _MAX_CACHED_FUNCTIONS:
            _cache.popitem(last=False)
        return function


def _load_into_session(
    concrete: Any, specs: list[tf.TensorSpec]
) -> Callable[..., list[np.ndarray]]:
    variables = {id(variable.handle): variable for variable in concrete.variables}
    constants = {
        id(tensor): tensor.numpy()
        for tensor in concrete.captured_inputs
        if tensor.dtype != tf.resource
    }
    if len(variables) + len(constants) < len(concrete.captured_inputs):
        raise NotImplementedError(
            "The function captures a non-variable resource, such as a lookup table."
        )
    with tf.Graph().as_default() as graph, graph.device("/CPU:0"):
        copies = {
            key: tf.Variable(tf.zeros(variable.shape, variable.dtype))
            for key, variable in variables.items()
        }
        captures = {key: variable.handle for key, variable in copies.items()}
        captures |= {key: tf.constant(value) for key, value in constants.items()}
        inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        sources = inputs + [captures[id(capture)] for capture in concrete.captured_inputs]
        outputs = tf.import_graph_def(
            concrete.graph.as_graph_def(),
            {tensor.name: source for tensor, source in zip(concrete.inputs, sources, strict=True)},
            [tensor.name for tensor in concrete.outputs],
        )
        initializer = tf.group([variable.initializer for variable in copies.values()])
    # The graph is a single XLA call, so run it on the calling thread and skip graph optimization.
    config = tf.compat.v1.ConfigProto(
        device_count={"GPU": 0},
        inter_op_parallelism_threads=-1,
        intra_op_parallelism_threads=tf.config.threading.get_intra_op_parallelism_threads(),
    )
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    session = tf.compat.v1.Session(graph=graph, config=config)
    session.run(initializer)
    return make_session_callable(session, inputs, outputs)
