"""The parts of the manual that are quoted from recorded studies, so that no figure in it can go
stale.

`<!-- cues: finding -->` opens such a part, as does `<!-- cues: table 2 -->`, and `<!-- end -->`
closes it.
"""

import re

from iccl_jax._src.report.tables import Table
from iccl_jax._src.studies.catalog import STUDIES
from iccl_jax._src.studies.study import recorded

_QUOTE = re.compile(r"(<!-- (?P<study>\w+): (?P<part>[\w ]+) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def _markdown(table: Table) -> str:
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
    return f"*{table.caption}*\n\n" + "\n".join(lines)


def _part(name: str, part: str) -> str:
    study = STUDIES[name]
    dataset = recorded(name)
    if part == "finding":
        return study.finding(dataset)
    return _markdown(study.tables(dataset)[int(part.removeprefix("table ")) - 1])


def with_fresh_quotes(text: str) -> str:
    return _QUOTE.sub(lambda quote: f"{quote[1]}\n{_part(quote['study'], quote['part'])}\n\n", text)
