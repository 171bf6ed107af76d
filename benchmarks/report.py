"""Results as ratios and as Markdown tables."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import markdown, picture
from benchmarks.drop_in.tables import tables as drop_in
from benchmarks.first_run.tables import tables as first_run
from benchmarks.real import report as real

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
README = PAGE.parents[1] / "README.md"
PICTURE = PAGE.with_name("gpu.png")
Result = dict[str, Any]


def ratio(ours: Result, peer: Result, slack: float) -> float | None:
    """The peer's time over jaxreg's, or None if jaxreg's score is worse."""
    matched = ours["score"] <= peer["score"] + slack * abs(peer["score"])
    return peer["fit"] / ours["fit"] if matched else None


def _pairs(ours: Result, peer: Result) -> list[tuple[Result, Result]]:
    """Their figures at each size that both ran, from the largest down."""
    return [(a, b) for a in ours.get("sizes", ()) for b in peer["sizes"] if a["rows"] == b["rows"]]


def wins_from(pairs: list[tuple[Result, Result]], slack: float) -> str:
    """The least of the timed sizes from which jaxreg wins at every larger one."""
    if len(pairs) == 1:
        return ""
    least = "none"
    for a, b in pairs:
        if (ratio(a, b, slack) or 0) < 1:
            break
        least = f"{a['rows']:,}"
    return least


def _table(header: str, rows: list[list[str]]) -> str:
    return markdown.table(header.split(", "), rows)


def _seconds(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _gigabytes(size: Result) -> str:
    return f"{size['peak_bytes'] / 1e9:.2f}" if size["peak_bytes"] else ""


def _setting(results: list[Result]) -> str:
    machines = dict.fromkeys(case["machine"] for case in results)
    peers = {e["version"] for case in results for e in case["entrants"] if e.get("version")}
    named = f" Peers: {', '.join(sorted(peers))}." if peers else ""
    return f"Measured on {'; '.join(machines)}.{named}"


def tables(results: list[Result]) -> str:
    """The times that have a target of their own, the ratios, then every entrant's figures."""
    absolute, ratios, details = [], [], []
    for case in results:
        ours, slack, name = case["entrants"][0], case["slack"], case["name"]
        allowed = f"; score within {slack:.1%}".replace(".0%", "%") if slack > 0.001 else ""

        def work(size: Result, case: Result = case) -> str:
            return f"{size['rows']:,} rows, {case['dtype']}; {case['work']}"

        timed = [size["rows"] for size in ours.get("sizes", ())]
        if (goal := case.get("target_seconds")) and case["rows"] in timed:
            r = ours["sizes"][0]
            absolute.append([name, work(r), f"**{r['fit']:.3g} s**", f"{goal:g} s"])
        for entrant in case["entrants"]:
            if "skipped" in entrant:
                details.append([name, entrant["name"], "", entrant["skipped"], *[""] * 6])
            if "sizes" not in entrant:
                continue
            r = entrant["sizes"][0]
            label = [name, entrant["name"], f"{r['rows']:,}", f"{case['metric']} {r['score']:.6g}"]
            times = [_seconds(r[key]) for key in ("fit", "first", "transfer", "predict")]
            details.append([*label, *times, str(r["runs"]), _gigabytes(r)])
            if entrant is not ours and (pairs := _pairs(ours, entrant)):
                value = ratio(*pairs[0], slack)
                speed = "void: less accurate" if value is None else f"**{value:.3g}x**"
                target = f"{entrant['target']:g}x" if entrant["target"] else ""
                what = work(pairs[0][0]) + allowed
                ratios.append([name, what, entrant["name"], speed, target, wins_from(pairs, slack)])
    columns = "case, library, rows, accuracy, fit s, first fit s, transfer s, predict s, runs"
    parts = {
        "case, work, fit, target": absolute,
        "case, work, peer, speed-up, target, wins from rows": ratios,
        f"{columns}, peak GB": details,
    }
    return "\n\n".join([_setting(results), *(_table(*part) for part in parts.items() if part[1])])


def growth(results: list[Result]) -> str:
    """Each model's time and memory at two sizes."""
    rows = []
    for case in results:
        if "sizes" in (ours := case["entrants"][0]):
            large, small = ours["sizes"][0], ours["sizes"][-1]
            times = [_seconds(small["fit"]), _seconds(large["fit"])]
            figures = (
                *times,
                f"{large['fit'] / small['fit']:.0f}x",
                *map(_gigabytes, (small, large)),
            )
            rows.append([case["work"], f"{small['rows']:,}", *figures])
    header = "model, n, fit s at n, at 10n, growth, peak GB at n, at 10n"
    return f"{_setting(results)}\n\n{_table(header, rows)}"


def publish() -> None:
    """Rewrite the tables of docs/benchmarks.md and the README, and the GPU's picture."""
    suites = {"cpu": tables, "gpu": tables, "growth": growth, "first-run": first_run}
    _rewrite(PAGE, suites | {"real": real.tables, "drop-in": drop_in})
    _rewrite(README, {"real": real.summary})
    picture.draw(_stored("gpu"), PICTURE)


def _stored(suite: str) -> list[Result]:
    return [json.loads(path.read_text()) for path in sorted((RESULTS / suite).glob("*.json"))]


def _rewrite(page: Path, suites: dict[str, Callable[[list[Result]], str]]) -> None:
    text = page.read_text(encoding="utf-8")
    for suite, render in suites.items():
        results = _stored(suite)
        body = render(results) if results else "Not measured."
        before, after = re.split(rf"(?s)(?<=<!-- {suite} -->).*(?=<!-- /{suite} -->)", text)
        text = f"{before}\n{body}\n{after}"
    page.write_text(text, encoding="utf-8")
