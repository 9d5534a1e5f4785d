"""The back end of `torch.compile`. torch makes a graph functional, differentiates it and parts it in two."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from tdsl.aten.drawing import DECOMPOSITIONS, give_keys
from tdsl.aten.symbolic import guard_units
from tdsl.aten.written_out import find_attention
from tdsl.bridge import saving
from tdsl.bridge.collecting import without_full_collections
from tdsl.bridge.cutting import compile_graph
from tdsl.bridge.options import LibraryCalls, check_names
from tdsl.bridge.segment import Compiling
from tdsl.bridge.spending import Purse
from tdsl.bridge.weights import mark_constant, weight_positions
from tdsl.function.definition import SETTINGS
from tdsl.ir.errors import ConfigError, suggestion
from tdsl.passes import pipeline
from tdsl.runtime import settings

_FLAGS = ("checks", "tf32", "strict", "constant")
#: For each of torch's modes, how to tune, and whether it asks for CUDA graphs.
_MODES = {
    "default": (None, False),
    "reduce-overhead": (None, True),
    "max-autotune": ("full", True),
    "max-autotune-no-cudagraphs": ("full", False),
}


@functools.cache
def _warn_of_no_cuda_graphs() -> None:
    warnings.warn(
        "tdsl: this mode does not replay calls as CUDA graphs. torch.cuda.graph can capture one.",
        stacklevel=1,
    )


def _rewrite(graph: fx.Graph, results: int | None) -> None:
    guard_units(graph)
    give_keys(graph)
    find_attention(graph, results)


def _partition(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
    saving.note_what_eager_saves(joint.graph, num_fwd_outputs)
    _rewrite(joint.graph, num_fwd_outputs)
    return saving.partition(joint, inputs, num_fwd_outputs, **options)


def compile_model(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: Mapping[str, Any],
    told: dict[str, set[Any]],
) -> Callable[..., Any]:
    check_names(options, (*SETTINGS, *_FLAGS), 'backend="tdsl"')
    for name in options.keys() & _FLAGS:
        if not isinstance(options[name], bool):
            raise ConfigError(f"{name} must be True or False, not {options[name]!r}")
    if (mode or "default") not in _MODES:
        raise ConfigError(f"mode cannot be {mode!r}", suggestion(mode, _MODES))
    tune, replayed = _MODES[mode or "default"]
    if replayed:
        _warn_of_no_cuda_graphs()
    resolved = settings.resolve(
        **{"tune": tune, **{name: options[name] for name in options.keys() & SETTINGS}}
    )
    pipeline.check_names(resolved.disable)
    is_broken = getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)
    how = Compiling(resolved, options.get("checks", True), options.get("tf32"), Purse(is_broken))
    library = LibraryCalls(options.get("strict", False), told.setdefault(repr(options), set()))

    weights = weight_positions(module, inputs) if options.get("constant") else ()

    @without_full_collections()  # a backward is compiled when it is first called
    def half(name: str, graph: fx.GraphModule, inputs: Any) -> Any:
        return compile_graph(graph, name, how, library)

    def forward(graph: fx.GraphModule, inputs: Any) -> Any:
        how.purse.has_backward = True
        return half("forward", graph, inputs)

    def inference(graph: fx.GraphModule, inputs: Any) -> Any:
        _rewrite(graph.graph, None)
        if weights:
            mark_constant(graph.graph, weights)
        return half("forward", graph, inputs)

    compiler = aot_autograd(
        fw_compiler=forward,
        bw_compiler=functools.partial(half, "backward"),
        inference_compiler=inference,
        partition_fn=_partition,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )
    with _use_lazy_graph_module(True):  # or torch writes Python for each graph, which nothing runs
        return compiler(module, inputs)
