"""ONNX Runtime's `InferenceSession`, on a `Graph`."""

import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..engine import streams
from ..engine.arrays import check_declared_shape
from ..engine.cache import RecentlyUsed
from ..engine.errors import ArgumentError, Error, ModelError, ShapeError, StateError, UnsupportedError
from ..engine.ir import Dimension, Net, Port
from ..engine.threads import get_num_threads, threads
from ..graph import Graph
from . import installation
from .binding import IOBinding, OrtValue, format_tensor_type
from .exceptions import LOAD_STATUSES, RUN_STATUSES, Fail, InvalidArgument, add_statuses, convert_error, make_error
from .fallback import Fallback
from .loading import Source, make_graph, read_source
from .profiling import Profiler
from .providers import CPU_PROVIDER, ProviderOptions, select_providers
from .settings import GraphOptimizationLevel, RunOptions, SessionOptions, check_supported, copy_options

if TYPE_CHECKING:
    from .session_model import OverridableModel

MAX_CACHED_VARIANTS = 4


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str  # such as "tensor(float)"
    shape: list[Dimension]


class OutputArg(NodeArg):
    """Infers `shape` when it is first read: that imports onnx, which is slow, and most callers read only `name`."""

    _get_shape: Callable[[], list[Dimension]]

    def __init__(self, name: str, type: str, get_shape: Callable[[], list[Dimension]]) -> None:
        vars(self).update(name=name, type=type, _get_shape=get_shape)

    @cached_property
    def shape(self) -> list[Dimension]:
        return self._get_shape()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NodeArg) and _copy_node_arg(self) == _copy_node_arg(other)

    def __repr__(self) -> str:
        return repr(_copy_node_arg(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return NodeArg, (self.name, self.type, self.shape)


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    graph_name: str
    producer_name: str
    domain: str
    description: str
    graph_description: str
    version: int


class InferenceSession:
    _graph: Graph  # absent if the model was refused at load
    _model_path: str | None = None  # optimum reads it
    _overridable: "OverridableModel | None" = None
    _skeleton = b""  # for shape inference; empty if the declared output shapes are static
    _fallback: Fallback | None = None  # set if ONNX Runtime runs the model
    _standby: Fallback | None = None  # set if ONNX Runtime may take over when a run is refused
    _allows_run_fallback = True
    _profiler: Profiler | None = None
    _profiling_start_time_ns = 0

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **keywords: Any,
    ) -> None:
        try:
            self._sess_options = options = copy_options(sess_options)
            # insightface reads these two.
            self._providers: list[str] = [CPU_PROVIDER]
            self._provider_options: ProviderOptions = {CPU_PROVIDER: {}}
            profiler = Profiler(os.fspath(options.profile_file_prefix)) if options.enable_profiling else None
            with profiler.record_event("session_initialization") if profiler else nullcontext():
                self._load_model(read_source(path_or_bytes), select_providers(providers, provider_options), keywords)
        except Error as error:
            raise convert_error(error, LOAD_STATUSES) from None
        if profiler:
            self._profiler, self._profiling_start_time_ns = profiler, profiler.start_time_ns
            self._write_profile = weakref.finalize(self, profiler.write_file)

    def _load_model(self, source: Source, selected: ProviderOptions, keywords: dict[str, Any]) -> None:
        from .session_model import load_session_model  # with protobuf, which `import blockdnn` does without

        options, real = self._sess_options, None
        if isinstance(source, str | os.PathLike):
            self._model_path = os.fspath(source)
        if installation.real_package and (self._model_path or isinstance(source, bytes | bytearray | memoryview)):
            stored = os.path.abspath(self._model_path) if self._model_path else bytes(source)  # type: ignore[arg-type]
            real = Fallback(stored, options, selected, keywords)
        self._standby = real if installation.allows_fallback else None
        try:
            check_supported(options)
            net, self._overridable, self._skeleton = load_session_model(source, options)
            self._graph = make_graph(net, {})
        except (UnsupportedError, ModelError, ShapeError) as refusal:
            if not self._standby:
                raise
            self._standby.activate(refusal)
            self._fallback = self._standby
        self._use_providers(selected)
        if options.optimized_model_filepath:
            # ONNX Runtime's tools depend on its own rewrites, and on the node names that those keep.
            (real.write_optimized_model if real else self._write_optimized_model)()

    def _write_optimized_model(self) -> None:
        options = self._sess_options
        path = os.fspath(options.optimized_model_filepath)
        if options._entries.get("session.save_model_format", "ORT" if path.endswith(".ort") else "ONNX") != "ONNX":
            raise UnsupportedError(f"optimized_model_filepath={path!r}: the ORT format needs onnxruntime and install()")
        self._graph.save(path, options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL or None)

    def _use_providers(self, selected: ProviderOptions) -> None:
        if (real := self._fallback or self._standby) and real.providers != selected:
            self._standby = replace(real, providers=selected)
            self._fallback = self._fallback and self._standby
        self._providers, self._provider_options = list(selected), selected

    def _make_graph(self, net: Net) -> Graph:
        return Graph.from_net(net, precision=self._graph.options.precision)

    def __getstate__(self) -> dict[str, Any]:
        transient = ("_standby", "_profiler", "_write_profile", "_variants")
        return {name: value for name, value in vars(self).items() if name not in transient}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[np.ndarray]:
        """The named outputs, or all of them."""
        return self._run_model(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        results = self._run_model(output_names, input_dict_ort_values, run_options)
        return [OrtValue.from_result(y) for y in results]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[np.ndarray], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run in the background, then call `callback(outputs, user_data, error_message)`. The inputs are not copied."""

        def run_and_report() -> None:
            try:
                results, message = InferenceSession.run(self, output_names, feed, run_options), ""
            except Exception as error:
                results, message = [], str(error) or repr(error)
            try:
                callback(results, user_data, message)
            except Exception:
                logging.getLogger("blockdnn").exception("the callback of run_async raised")

        feed = dict(input_feed)
        streams.submit(run_and_report)

    def _run_model(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None
    ) -> list[Any]:
        if isinstance(output_names, str):
            message = f"output_names must be a list of names, got the string {output_names!r}"
            raise make_error(ArgumentError, (InvalidArgument,), message)
        if run_options is not None:
            _check_not_terminated(run_options)
        try:
            results = (self._run_fallback if self._fallback else self._run_graph)(output_names, input_feed)
        except Error as error:
            if isinstance(error, UnsupportedError) and self._allows_run_fallback and self._activate_standby(error):
                return self._run_model(output_names, input_feed, run_options)
            is_invalid = not self._fallback and not self._is_valid_request(output_names, input_feed)
            raise convert_error(error, {Exception: (InvalidArgument,)} if is_invalid else RUN_STATUSES) from None
        if run_options is not None:
            _check_not_terminated(run_options)
        return results

    def _activate_standby(self, refusal: UnsupportedError) -> bool:
        if self._fallback or not self._standby:
            return False
        self._standby.activate(convert_error(refusal, RUN_STATUSES))
        self._fallback = self._standby
        return True

    def _run_fallback(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        assert self._fallback is not None
        with self._profiler.record_event("model_run") if self._profiler else nullcontext():
            return self._fallback.run(output_names, input_feed)

    def _run_graph(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        graph = self._graph
        if type(input_feed) is dict or isinstance(input_feed, Mapping):
            if OrtValue in map(type, input_feed.values()):
                input_feed = {name: x.array if type(x) is OrtValue else x for name, x in input_feed.items()}
            if self._overridable and (fed_names := frozenset(filter(self._overridable.inputs.get, input_feed))):
                graph = self._variants.get(fed_names) or self._variants.put(
                    fed_names, self._make_graph(self._overridable.translate(fed_names))
                )
        names = list(dict.fromkeys(output_names)) if output_names else None
        cap = self._sess_options.intra_op_num_threads
        run = partial(_run_profiled, self._profiler, self._providers[0], graph) if self._profiler else graph.run
        if 0 < cap < get_num_threads():
            with threads(cap):
                results = run(input_feed, names)
        else:
            results = run(input_feed, names)
        return [results[name] for name in output_names or graph._program.output_names]

    @cached_property
    def _variants(self) -> RecentlyUsed[Graph]:
        """Graphs by the set of initialisers that they take as inputs."""
        return RecentlyUsed(MAX_CACHED_VARIANTS)

    def _is_valid_request(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> bool:
        """Whether the names and shapes agree with the model's declarations."""
        graph, optional = self._graph, self._overridable.inputs if self._overridable else {}
        if not isinstance(input_feed, Mapping) or input_feed.keys() - optional != set(graph.input_names):
            return False
        try:
            for port in graph.net.inputs:
                x = input_feed[port.name]
                check_declared_shape(port, np.shape(x.array if isinstance(x, OrtValue) else x))
        except ValueError:
            return False
        return set(output_names or ()) <= set(graph.output_names)

    def get_inputs(self) -> list[NodeArg]:
        if self._fallback:
            return list(map(_copy_node_arg, self._fallback.get_session().get_inputs()))
        return [
            NodeArg(port.name, format_tensor_type(port.dtype), list(port.shape or ()))
            for port in self._graph.net.inputs
        ]

    def get_outputs(self) -> list[NodeArg]:
        if self._fallback:
            return list(map(_copy_node_arg, self._fallback.get_session().get_outputs()))
        return [
            OutputArg(port.name, format_tensor_type(port.dtype), partial(self._get_output_shape, port))
            for port in self._graph.net.outputs
        ]

    def _get_output_shape(self, port: Port) -> list[Dimension]:
        return list(self._inferred_shapes.get(port.name) or port.shape or ())

    @cached_property
    def _inferred_shapes(self) -> dict[str, list[Dimension]]:
        from .session_model import infer_output_shapes

        return infer_output_shapes(self._skeleton) if self._skeleton else {}

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The initialisers that are also inputs, which a feed may include."""
        if self._fallback:
            return list(map(_copy_node_arg, self._fallback.get_session().get_overridable_initializers()))
        inputs = self._overridable.inputs if self._overridable else {}
        return [NodeArg(name, format_tensor_type(dtype), list(shape)) for name, (dtype, shape) in inputs.items()]

    def get_modelmeta(self) -> ModelMetadata:
        if self._fallback:
            metadata = self._fallback.get_session().get_modelmeta()
            return ModelMetadata(*(getattr(metadata, field.name) for field in fields(ModelMetadata)))
        net = self._graph.net
        origin: dict[str, Any] = dict(net.origin)
        return ModelMetadata(dict(net.metadata), net.name, origin.pop("producer"), **origin)

    def get_session_options(self) -> SessionOptions:
        return copy_options(self._sess_options)

    def get_providers(self) -> list[str]:
        return self._fallback.get_session().get_providers() if self._fallback else list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return deepcopy(self._provider_options)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        self._use_providers(select_providers(providers, provider_options))

    def disable_fallback(self) -> None:
        """From now on, a run that blockdnn refuses is not repeated on ONNX Runtime."""
        self._allows_run_fallback = False

    def enable_fallback(self) -> None:
        self._allows_run_fallback = True

    def end_profiling(self) -> str:
        """Write the profile and return its file name, or "" if the session is not being profiled."""
        if not (profiler := self._profiler):
            return ""
        self._profiler = None
        self._write_profile()
        if not self._fallback:
            self._graph = self._make_graph(self._graph.net)  # the new one has no timers
            vars(self).pop("_variants", None)
        return profiler.file_name

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding.targets:
            raise make_error(ArgumentError, (InvalidArgument,), "no output is bound")
        try:
            iobinding.store_results(self._run_model(list(iobinding.targets), iobinding.inputs, run_options))
        except Error as error:
            # ONNX Runtime raises a plain RuntimeError from this method.
            raise add_statuses(convert_error(error, RUN_STATUSES), (RuntimeError,)) from None


def _run_profiled(
    profiler: Profiler, provider: str, graph: Graph, input_feed: Mapping[str, Any], names: list[str] | None
) -> dict[str, np.ndarray]:
    program = graph._selection(graph._program, tuple(names)) if names else graph._program
    with profiler.record_event("model_run", program, provider):
        return graph.run(input_feed, names)


def _check_not_terminated(run_options: RunOptions) -> None:
    if run_options.terminate:
        raise make_error(StateError, (Fail,), "Exiting due to terminate flag being set to true.")


def _copy_node_arg(argument: Any) -> NodeArg:
    return NodeArg(argument.name, argument.type, argument.shape)
