"""A module's outcomes as a result file, and those files as Markdown."""

from collections import Counter
from typing import Any

from benchmarks import markdown
from benchmarks.drop_in.reasons import reason_for

Result = dict[str, Any]


def summary(records: list[Result]) -> Result:
    """The count of each outcome, and the errors of each test function that failed."""
    failures: dict[str, Counter[str]] = {}
    for record in records:
        if record["outcome"] == "failed":
            function = record["test"].split("::")[1].partition("[")[0]
            failures.setdefault(function, Counter())[record["error"][:120]] += 1
    outcomes = Counter(record["outcome"] for record in records)
    counts = {name: outcomes[name] for name in ("passed", "failed", "skipped", "unrelated")}
    return counts | {"failures": failures}


def _counts(name: str, passed: int, failed: int) -> list[str]:
    run = passed + failed
    return [name, f"{run:,}", f"{passed:,}", f"{passed / run:.0%}" if run else ""]


def tables(results: list[Result]) -> str:
    """The share that passes in each module, and then the failures by their reason."""
    shares = [_counts(f"`{r['module']}`", r["passed"], r["failed"]) for r in results]
    shares.append(_counts("all", *(sum(r[key] for r in results) for key in ("passed", "failed"))))
    reasons: Counter[str] = Counter()
    for result in results:
        for function, errors in result["failures"].items():
            for error, count in errors.items():
                reasons[reason_for(function, error)] += count
    versions = ", ".join(sorted({result["version"] for result in results}))
    parts = (
        f"Measured with scikit-learn {versions}.",
        markdown.table(["module", "tests", "pass", "share"], shares),
        markdown.table(["failures", "reason"], [[str(n), why] for why, n in reasons.most_common()]),
    )
    return "\n\n".join(parts)
