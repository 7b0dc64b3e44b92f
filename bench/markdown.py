"""Markdown tables that also read well in a terminal."""

from collections.abc import Sequence


def markdown(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = [
        "-" * width if k < text_columns else "-" * (width - 1) + ":"
        for k, width in enumerate(widths)
    ]

    def line(row: Sequence[str]) -> str:
        cells = (
            cell.ljust(width) if k < text_columns else cell.rjust(width)
            for k, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(line, [rows[0], rule, *rows[1:]]))
