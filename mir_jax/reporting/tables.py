"""Format rows of text as CSV, so that every cell stays text in a spreadsheet."""

import csv
import io
import re
from collections.abc import Sequence

_FORMULA_START = re.compile(r"\s*[=+@-]")


def format_csv(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as CSV. A cell that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows([f"'{cell}" if _FORMULA_START.match(cell) else cell for cell in row] for row in rows)
    return buffer.getvalue()
