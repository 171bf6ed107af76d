"""Results as ratios and as Markdown tables."""

import json
import re
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
Result = dict[str, Any]


def ratio(ours: Result, peer: Result, slack: float) -> float | None:
    """The peer's time over jaxreg's, or None if jaxreg's score is worse."""
    matched = ours["score"] <= peer["score"] + slack * abs(peer["score"])
    return peer["fit"] / ours["fit"] if matched else None


def wins_from(ours: list[Result], peer: list[Result], slack: float) -> str:
    """The least of the timed sizes from which jaxreg wins at every larger one."""
    if len(ours) == 1:
        return ""
    least = "none"
    for a, b in zip(ours, peer, strict=True):
        if (ratio(a, b, slack) or 0) < 1:
            break
        least = f"{a['rows']:,}"
    return least


def _table(header: str, rows: list[list[str]]) -> str:
    names = header.split(", ")
    return "\n".join(f"| {' | '.join(row)} |" for row in (names, ["---"] * len(names), *rows))


def _seconds(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def tables(results: list[Result]) -> str:
    """The ratios, then every entrant's figures."""
    ratios, details = [], []
    for case in results:
        ours, slack = case["entrants"][0], case["slack"]
        allowed = f"; score within {slack:.0%}" if slack > 0.001 else ""
        for entrant in case["entrants"]:
            label = [case["name"], entrant["name"]]
            if "skipped" in entrant:
                details.append([*label, entrant["skipped"], *[""] * 6])
                continue
            r = entrant["sizes"][0]
            times = [_seconds(r[key]) for key in ("fit", "first", "transfer", "predict")]
            peak = f"{r['peak_bytes'] / 1e9:.2f}" if r["peak_bytes"] else ""
            details.append(
                [*label, f"{case['metric']} {r['score']:.6g}", *times, str(r["runs"]), peak]
            )
            if entrant is not ours and "sizes" in ours:
                value = ratio(ours["sizes"][0], r, slack)
                ratios.append(
                    [
                        case["name"],
                        f"{r['rows']:,} rows, {case['dtype']}; {case['work']}{allowed}",
                        entrant["name"],
                        "void: less accurate" if value is None else f"**{value:.3g}x**",
                        f"{entrant['target']:g}x" if entrant["target"] else "",
                        wins_from(ours["sizes"], entrant["sizes"], slack),
                    ]
                )
    machines = dict.fromkeys(case["machine"] for case in results)
    peers = dict.fromkeys(e["version"] for c in results for e in c["entrants"] if e.get("version"))
    return "\n\n".join(
        [
            f"Measured on {'; '.join(machines)}. Peers: {', '.join(sorted(peers)) or 'none'}.",
            _table("case, work, peer, speed-up, target, wins from rows", ratios),
            _table(
                "case, library, accuracy, fit s, first fit s, transfer s, predict s, runs, peak GB",
                details,
            ),
        ]
    )


def publish() -> None:
    """Rewrite the tables of docs/benchmarks.md from the stored results."""
    text = PAGE.read_text(encoding="utf-8")
    for platform in ("cpu", "gpu"):
        results = [json.loads(p.read_text()) for p in sorted((RESULTS / platform).glob("*.json"))]
        body = tables(results) if results else "Not measured."
        before, after = re.split(rf"(?s)(?<=<!-- {platform} -->).*(?=<!-- /{platform} -->)", text)
        text = f"{before}\n{body}\n{after}"
    PAGE.write_text(text, encoding="utf-8")
