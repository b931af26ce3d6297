"""The table of claims: one row for each, grouped by paper, with the failures first."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from iccl_jax._src.report.claims import OUR_SOURCE, Claim

# A source that names no author is a place in the first paper.
_PAPERS = {"": "Li, Ding and Hu (2026)", "Lee": "Lee (2025)", OUR_SOURCE: OUR_SOURCE}


@dataclasses.dataclass(frozen=True)
class Row:
    """One claim, with its verdict for each learner.

    `study` names the first section that tests it.
    """

    claims: Sequence[Claim]
    study: str
    explanation: str

    @property
    def failures(self) -> list[Claim]:
        return [claim for claim in self.claims if claim.verdict == "fails"]

    @property
    def rank(self) -> tuple[float, bool]:
        return -len(self.failures) / len(self.claims), all(
            claim.verdict == "holds" for claim in self.claims
        )


@dataclasses.dataclass(frozen=True)
class Paper:
    name: str
    rows: Sequence[Row]

    @property
    def counts(self) -> collections.Counter:
        return collections.Counter(claim.verdict for row in self.rows for claim in row.claims)


def _paper_of(claim: Claim) -> str:
    return _PAPERS[max(filter(claim.source.startswith, _PAPERS), key=len)]


def by_paper(claims: Iterable[tuple[str, Claim]], explanations: Mapping[str, str]) -> list[Paper]:
    """Each claim comes with its section's name.

    `explanations` says for some ids why they can fail.
    """
    groups = collections.defaultdict(list)
    for study, claim in claims:
        groups[claim.id].append((study, claim))
    rows = [
        Row([claim for _, claim in own], own[0][0], explanations.get(key, ""))
        for key, own in groups.items()
    ]
    rows.sort(key=lambda row: row.rank)
    papers = (
        Paper(name, [row for row in rows if _paper_of(row.claims[0]) == name])
        for name in _PAPERS.values()
    )
    return [paper for paper in papers if paper.rows]
