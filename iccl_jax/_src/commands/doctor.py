"""`iccl doctor`."""

import argparse
import dataclasses
import json

from iccl_jax._src.commands.device_checks import Finding, examine, machine
from iccl_jax._src.commands.flags import add_switch

EXAMPLE = "iccl doctor --json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_switch(parser, "json", "Print one JSON object.")


def _line(finding: Finding) -> str:
    start = f"{'ok' if finding.passed else 'FAILED':<8}{finding.name:<42}"
    if finding.error is not None:
        return start + finding.error
    return (
        f"{start}{finding.gap:<10.1e}{finding.tolerance:<10.0e}{finding.throughput:,.0f} "
        f"{finding.unit} a second"
    )


def run(flags: argparse.Namespace) -> int:
    found = machine()
    findings = []
    if not flags.json:
        print(", ".join(f"{name} {version}" for name, version in found["versions"].items()))
        print(f"{found['system']}; {found['backend']}: {', '.join(found['devices'])}")
        print(*(f"{name}={value}" for name, value in found["environment"].items()), "", sep="\n")
        print(f"{'':<8}{'check':<42}{'gap':<10}{'allowed':<10}throughput", flush=True)
    for finding in examine():
        findings.append(finding)
        if not flags.json:
            print(_line(finding), flush=True)
    failed = [finding.name for finding in findings if not finding.passed]
    if flags.json:
        checks = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps(found | {"checks": checks, "passed": not failed}, allow_nan=False))
    elif failed:
        print(
            f"\nDo not trust these devices for: {', '.join(failed)}. JAX_PLATFORMS=cpu does "
            "without an accelerator."
        )
    else:
        print("\nAll checks passed. A gap is the largest error, relative to float64 on the host.")
    return int(bool(failed))
