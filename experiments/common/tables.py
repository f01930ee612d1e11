"""Write a table as Markdown, CSV and LaTeX. Every cell is escaped, so that a class name stays text."""

import csv
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path

Table = Sequence[Sequence[str]]  # rows of cells; the first row is the header

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "±": r"$\pm$",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
    }
)


def _collapse_whitespace(cell: str) -> str:
    return " ".join(cell.split())


def format_markdown(table: Table) -> str:
    """Return `table` as Markdown, with every column but the first aligned right."""

    def format_row(row: Sequence[str]) -> str:
        cells = [re.sub(r"([\\`*_<>\[\]|&~$])", r"\\\1", _collapse_whitespace(cell)) for cell in row]
        return f"| {' | '.join(cells)} |\n"

    header, *rows = table
    separator = "|---|" + "--:|" * (len(header) - 1) + "\n"
    return format_row(header) + separator + "".join(map(format_row, rows))


def format_csv(table: Table) -> str:
    """Return `table` as CSV. A cell that a spreadsheet would evaluate as a formula is prefixed with an apostrophe."""
    output = io.StringIO()
    writer = csv.writer(output)
    for row in table:
        writer.writerow(f"'{cell}" if re.match(r"\s*[=+@-]", cell) else cell for cell in row)
    return output.getvalue()


def format_latex(table: Table) -> str:
    """Return `table` as a `tabular` environment that needs no package."""

    def format_row(row: Sequence[str]) -> str:
        return " & ".join(_collapse_whitespace(cell).translate(_LATEX_ESCAPES) for cell in row) + r" \\"

    header, *rows = table
    lines = [
        r"\begin{tabular}{l" + "r" * (len(header) - 1) + "}",
        r"\hline",
        format_row(header),
        r"\hline",
        *map(format_row, rows),
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def publish_table(table: Table, stem: Path) -> None:
    """Print `table` as Markdown, and write it to `stem` with the suffixes `.md`, `.csv` and `.tex`."""
    markdown = format_markdown(table)
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text(markdown, encoding="utf-8", newline="")
    stem.with_suffix(".csv").write_text(format_csv(table), encoding="utf-8-sig", newline="")
    stem.with_suffix(".tex").write_text(format_latex(table), encoding="utf-8", newline="")
    print(f"Wrote {stem}.md, .csv and .tex.", file=sys.stderr)
    print(markdown, end="")
