"""Text for the terminal."""

from collections.abc import Sequence


def printable(text: object) -> str:
    """`text` with control characters spelled out, so that a name from a file cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def table(rows: Sequence[Sequence[object]], text_columns: int = 1) -> str:
    """Aligned columns: the first `text_columns` to the left, the rest to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    aligners = [str.ljust if index < text_columns else str.rjust for index in range(len(widths))]
    return "\n".join(
        "  ".join(align(cell, width) for align, cell, width in zip(aligners, row, widths)).rstrip() for row in cells
    )
