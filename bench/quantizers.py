"""A network in int8 from each engine's own quantiser, at its defaults but for per-channel weights."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

import blockdnn as bd


def by_blockdnn(source, batches, target):
    bd.quantize(bd.load(source), batches).save(target)


def by_onnxruntime(source, batches, target):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = ({"x": x} for x in batches)

        def get_next(self):
            return next(self.feeds, None)

    model = onnx.load(source)
    if model.opset_import[0].version < 13:  # which brought per-channel scales
        model = onnx.version_converter.convert_version(model, 13)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, prepared := Path(folder) / "prepared.onnx")
        quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
        unsigned = quantization.QuantType.QUInt8  # its faster choice on x86
        quantization.quantize_static(prepared, target, Reader(), per_channel=True, activation_type=unsigned)


def by_openvino(source, batches, target):
    sys.modules["openvino_telemetry"] = None  # its import then fails: no usage reports
    os.environ["NNCF_CI"] = "1"  # NNCF's own switch for them
    nncf, openvino = pytest.importorskip("nncf"), pytest.importorskip("openvino")
    model = nncf.quantize(openvino.Core().read_model(source), nncf.Dataset(batches), subset_size=len(batches))
    openvino.save_model(model, target, compress_to_fp16=False)


QUANTIZERS = {"blockdnn": by_blockdnn, "onnxruntime": by_onnxruntime, "openvino": by_openvino}


def int8_file(engine, source, batches, folder):
    """Made on first use; `folder` belongs to one set of batches."""
    target = folder / f"{Path(source).stem}.{engine}.{'xml' if engine == 'openvino' else 'onnx'}"
    if not target.exists():
        QUANTIZERS[engine](source, batches, target)
    return str(target)
