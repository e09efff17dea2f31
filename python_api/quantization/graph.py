"""A calibrated graph."""

from typing import Self

from ..engine.errors import ArgumentError
from ..engine.ir import Net
from ..engine.options import Options
from ..graph import Graph
from .report import Report


class QuantizedGraph(Graph):
    """It holds the network in int8 and in float. Calls, summaries and saving use the one that is switched on."""

    report: Report
    is_quantized: bool = True
    _nets: dict[bool, Net]

    @classmethod
    def of(cls, quantized: Net, original: Net, report: Report, options: Options) -> Self:
        graph = cls.from_net(quantized, **vars(options))
        graph.report, graph._nets = report, {True: quantized, False: original}
        return graph

    def set_quantize(self, mode: bool = True) -> Self:
        """Run in int8, or in float."""
        if not isinstance(mode, bool):
            raise ArgumentError(f"set_quantize takes True or False, got {mode!r}")
        if mode != self.is_quantized:
            program = self._new_program(self._nets[mode])
            self._changed()
            self._program, self.is_quantized = program, mode
        return self
