"""What quantisation did to each layer."""

from dataclasses import dataclass
from typing import NamedTuple

from ..text import table


class LayerReport(NamedTuple):
    name: str
    reason: str | None  # why it stays in float; None for an int8 layer
    multiply_adds: int  # for one sample
    error: float | None  # of its own result in int8, relative to that result
    effect: float | None  # the outputs' error with this layer alone in int8, if that had to be measured


@dataclass(frozen=True)
class Report:
    layers: tuple[LayerReport, ...]
    error: float  # the worst output's RMS error over its standard deviation, on calibration samples
    samples: int

    @property
    def float_share(self) -> float:
        """Of the layers' multiply-adds."""
        total = sum(layer.multiply_adds for layer in self.layers)
        return sum(layer.multiply_adds for layer in self.layers if layer.reason) / (total or 1)

    def __str__(self) -> str:
        rows = [("layer", "runs in", "multiply-adds", "error", "effect")]
        for name, reason, work, error, effect in self.layers:
            rows.append((name, f"float: {reason}" if reason else "int8", f"{work:,}", _share(error), _share(effect)))
        count = sum(not layer.reason for layer in self.layers)
        return (
            f"{table(rows, text_columns=2)}\n"
            f"{count} of {len(self.layers)} layers in int8, {self.float_share:.1%} of the multiply-adds in float\n"
            f"output error {self.error:.2%}, calibrated on {self.samples} samples"
        )


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.2%}"
