"""Graphs, operators, planning and execution. Users reach it through the `blockdnn` package."""
