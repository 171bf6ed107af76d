"""How the benchmark of scikit-learn's own tests counts their outcomes."""

from benchmarks.drop_in.tables import summary, tables


def test_the_share_counts_only_the_tests_that_ran_on_our_estimators():
    outcomes = ["passed", "passed", "passed", "failed", "skipped", "unrelated"]
    records = [
        {"test": f"test_a.py::test_new[{k}]", "outcome": outcome, "error": "KeyError: 1"}
        for k, outcome in enumerate(outcomes)
    ]
    result = summary(records)
    assert result["failures"] == {"test_new": {"KeyError: 1": 1}}
    text = tables([{"module": "a", "version": "1.9", **result}])
    assert "| all | 4 | 3 | 75% |" in text
    assert "| 1 | Not explained. |" in text
