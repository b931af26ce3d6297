"""Tables for a paper. Whatever a user has named stays text."""

import re

from iccl_jax._src.report.tables import Table

_AS_TEXT = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # At the start of a row, LaTeX would read these as options of the line break before it.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def _text(cell: str) -> str:
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", " ".join(cell.split()).translate(_AS_TEXT))


def latex_table(table: Table) -> str:
    """Returns a `table` environment, which needs the package booktabs."""
    header, *rows = (" & ".join(map(_text, row)) + r" \\" for row in (table.header, *table.rows))
    columns = "l" + "r" * (len(table.header) - 1)
    body = [
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_text(table.caption)}}}",
            *body,
            r"\end{table}",
            "",
        ]
    )
