"""Findings as lines for a terminal."""

from encoderq_ops.verify.compare import Finding

_SHOWN_CHARS = 32


def line(finding: Finding) -> str:
    task, measure, gap, allowed, text = finding
    if measure == "cosine":
        found = f"{1 - gap:.7f} (at least {1 - allowed:g})"
    elif allowed:
        found = f"off by {gap:.6f} (at most {allowed:g})"
    else:
        found = "differ" if gap else "equal"
    verdict = "ok" if finding.passes else "MISMATCH"
    where = f"worst: {_shown(text)}" if gap > 0 else ""
    return f"  {verdict:<9}{task:<14}{measure:<12}{found:<34}{where}".rstrip()


def _shown(text: str | list[str]) -> str:
    """`repr` keeps control characters from the terminal."""
    if isinstance(text, list):
        return " + ".join(map(_shown, text))
    return repr(text[:_SHOWN_CHARS]) + (
        f"... ({len(text)} characters)" * (len(text) > _SHOWN_CHARS)
    )
