"""The real races' results as Markdown tables."""

import statistics
from typing import Any

from benchmarks import markdown
from benchmarks.real.races import RACES

Result = dict[str, Any]


def _peers(result: Result) -> dict[str, Result]:
    return {name: found for name, found in result["libraries"].items() if name != "jaxreg"}


def fastest_peer(result: Result) -> str:
    peers = _peers(result)
    return min(peers, key=lambda name: peers[name]["warm"])


def speed_up(result: Result, peer: str, own: Result, seconds: str = "warm") -> float | None:
    """The peer's warm time over one of jaxreg's, or None if jaxreg is less accurate."""
    race, other = RACES[result["name"]], result["libraries"][peer]
    matched = own[race.score] <= other[race.score] * (1 + race.slack)
    return other["warm"] / own[seconds] if matched else None


def _times(ratio: float | None) -> str:
    return "void" if ratio is None else f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.2g}x"


def _in_order(results: list[Result]) -> list[Result]:
    raced = [result for result in results if _peers(result)]
    return sorted(raced, key=lambda result: list(RACES).index(result["name"]))


def summary(results: list[Result]) -> str:
    """For each model, the median and the worst speed-up over each race's fastest peer."""
    by_model: dict[str, list[Result]] = {}
    for result in _in_order(results):
        by_model.setdefault(RACES[result["name"]].model, []).append(result)
    rows = []
    for model, group in by_model.items():
        peers = [fastest_peer(result) for result in group]
        cells = [model, str(len(group)), ", ".join(dict.fromkeys(peers))]
        for seconds in ("warm", "new"):
            ratios = [
                speed_up(result, peer, result["libraries"]["jaxreg"], seconds)
                for result, peer in zip(group, peers, strict=True)
            ]
            matched = [ratio for ratio in ratios if ratio is not None]
            cells.append(_times(statistics.median(matched) if matched else None))
            cells.append(_times(min(matched) if matched == ratios else None))
        rows.append(cells)
    header = ["model", "tables", "fastest peers", "warm: median", "worst"]
    return markdown.table([*header, "new process: median", "worst"], rows)


def tables(results: list[Result]) -> str:
    """A row for each race."""
    results = _in_order(results)
    others = list(dict.fromkeys(jax for result in results for jax in result["other JAX"]))
    rows = []
    for result in results:
        race, libraries = RACES[result["name"]], result["libraries"]
        own, peer = libraries["jaxreg"], fastest_peer(result)
        in_sklearn = "scikit-learn" in libraries
        again = [result["other JAX"].get(jax) for jax in others]
        rows.append(
            [
                race.name,
                "{}, {:,} x {}".format(race.table, *result["shape"]),
                f"{own['warm']:.2g}",
                _times(speed_up(result, "scikit-learn", own)) if in_sklearn else "",
                f"{race.target:g}x" if race.target else "",
                peer,
                f"{own[race.score] / libraries[peer][race.score]:.3f}",
                f"**{_times(speed_up(result, peer, own))}**",
                *(_times(speed_up(result, peer, found)) if found else "" for found in again),
                f"{own['new']:.2g}",
            ]
        )
    header = ["race", "table", "warm s", "over scikit-learn", "target", "fastest peer"]
    header += ["score over that peer's", "over that peer", *(f"on JAX {jax}" for jax in others)]
    machines = "; ".join(dict.fromkeys(result["machine"] for result in results))
    peers = sorted({found["version"] for r in results for found in _peers(r).values()})
    setting = f"Measured on {machines}. Peers: {', '.join(peers)}."
    return f"{setting}\n\n{markdown.table([*header, 'new process s'], rows)}"
