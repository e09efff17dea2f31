"""ONNX's own node tests. Run as a script, this prints the tables of docs/operators.md."""

import re
import warnings
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import blockdnn as bd
from blockdnn.onnx import backend
from blockdnn.onnx.handlers import HANDLERS
from blockdnn.onnx.tensors import ELEMENT_TYPES

DOCS = Path(__file__).parents[1] / "docs" / "operators.md"
EXPANSIONS = "Functions expanded into the above"
REFUSED = {"training": r"test_training_dropout", "opset 1": r"test_not_\dd"}
DIFFERENT = {
    "ceil-mode divisor": r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "rounding": r"test_logsoftmax_small_log_probability_(float32_axis_-?\d|float(32|64).*_expanded)(_ver18)?$"
    r"|test_sce_small_loss_float32",
}


def operators_in(graph):
    names = {node.op_type for node in graph.node}
    return names.union(*(operators_in(a.g) for node in graph.node for a in node.attribute if a.HasField("g")))


@cache
def cases_by_operator():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    groups = defaultdict(list)
    for case in cases:
        if operators_in(case.model.graph) <= HANDLERS.keys():
            groups[EXPANSIONS if "_expanded" in case.name else case.model.graph.node[-1].op_type].append(case)
    return groups


def exclusion(case):
    graph = case.model.graph
    if any(port.type.tensor_type.elem_type not in ELEMENT_TYPES for port in [*graph.input, *graph.output]):
        return "type"
    node = graph.node[0]
    if node.op_type == "Attention" and (node.input[4:] or node.output[1:] or "window_size" in str(node.attribute)):
        return "decoder"
    return next((reason for reason, pattern in (REFUSED | DIFFERENT).items() if re.match(pattern, case.name)), None)


def check(case, **options):
    graph = bd.load(case.model.SerializeToString(), **options)
    for data in case.data_sets:
        inputs, expected = (
            [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in part] for part in data
        )
        for got, wanted in zip(backend.PreparedModel(graph).run(inputs), expected, strict=True):
            np.testing.assert_allclose(got, wanted, case.rtol, case.atol, err_msg=case.name, strict=True)


@pytest.mark.parametrize("operator", [*sorted(HANDLERS), EXPANSIONS])
def test_node_tests_pass_and_exclusions_are_needed(operator):
    assert cases_by_operator()[operator] or operator == "MaxRoiPool"  # for which ONNX has no node test
    for case in cases_by_operator()[operator]:
        if reason := exclusion(case):
            with pytest.raises(AssertionError if reason in DIFFERENT else NotImplementedError):
                check(case)
        else:
            check(case)
            check(case, backend="reference")


def table():
    rows, total = ["| Operator | Passed | Excluded |", "|---|---|---|"], Counter()
    for operator in [*sorted(HANDLERS), EXPANSIONS]:
        counts = Counter(map(exclusion, cases_by_operator()[operator]))
        total += counts
        passed = counts.pop(None, 0)
        rows.append(f"| {operator} | {passed} | {', '.join(f'{n} {why}' for why, n in sorted(counts.items()))} |")
    return "\n".join([*rows, f"| All | {total[None]} | {total.total() - total[None]} |"])


def test_docs_list_every_operator_with_its_counts():
    docs = DOCS.read_text()
    assert re.findall(r"^\| (\w+) \| \d+ \|", docs, re.MULTILINE) == [*sorted(HANDLERS), "All"]
    assert all(f"| {reason} |" in docs for reason in ["type", "decoder", *REFUSED, *DIFFERENT])
    if f"onnx {onnx.__version__}" in docs:  # other releases have other tests
        assert table() in docs


def test_backend_runs_models_and_nodes():
    case = cases_by_operator()["Relu"][0]
    inputs, expected = case.data_sets[0]
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    np.testing.assert_array_equal(backend.run_model(case.model, inputs), expected)
    np.testing.assert_array_equal(backend.run_node(case.model.graph.node[0], inputs), expected)


if __name__ == "__main__":
    print(table())
