"""The manual's examples run, its links lead somewhere, and its table of derivatives is true."""

import inspect
import re
from pathlib import Path

import pytest

import jaxreg
from tests.cases import EVERYTHING, all_cases

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.thorough] * (page.stem == "analyst"))
        for page, text in PAGES.items()
        if "```python" in text
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in re.finditer(r"(?s)```python\n(.*?)```", PAGES[page]):
        lines_before = "\n" * PAGES[page].count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), namespace)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("jaxreg", "ConvergenceWarning GammaPrior Status hyperparameters load pearson shard"),
        ("jaxreg", "elastic_net_prox proximal_gradient metrics plot rbf"),
        ("jaxreg.core.hyper", "POSITIVE Hyper hyper"),
        ("jaxreg.io", "Encoder Layout TableModel atomic_write"),
        ("jaxreg.kernels", "Kernel Linear RBF"),
        ("jaxreg.sklearn", "SVR"),
    ],
)
def test_the_imports_that_earlier_manuals_showed_still_work(module, names):
    exec(f"from {module} import {', '.join(names.split())}", {})


def test_tune_takes_the_argument_that_earlier_manuals_showed():
    assert "steps" in inspect.signature(jaxreg.tune).parameters


def test_links_lead_to_files_and_headings():
    for page, text in PAGES.items():
        prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", text)
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / name).resolve() if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", PAGES[target])
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, (page.name, name, anchor)


def test_a_table_lists_every_page():
    """The site's navigation is made from these two tables."""
    readme, reference = ROOT / "README.md", ROOT / "docs" / "reference" / "index.md"
    for page in PAGES.keys() - {readme}:
        table = reference if page.parent == reference.parent and page != reference else readme
        assert f"]({page.relative_to(table.parent).as_posix()}) |" in PAGES[table]


def test_troubleshooting_has_every_status_and_quotes_real_messages():
    text = PAGES[ROOT / "docs" / "troubleshooting.md"]
    assert set(re.findall(r"(?m)^\| `([A-Z_]+)` \|", text)) == set(jaxreg.Status.__members__)
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "jaxreg").rglob("*.py"))
    source = re.sub(r'"\n\s*f?"', "", source)  # a message may span lines
    symptoms = "".join(re.findall(r"(?m)^\| (.*?) \|", text))
    quoted = re.findall(r'"(.*?)"', symptoms)
    assert quoted
    assert [words for words in quoted if words not in source] == []


def test_the_table_of_derivatives_is_what_the_contract_suite_checks():
    rows = re.findall(r"(?m)^\| (`.*) \|$", PAGES[ROOT / "docs" / "transforms.md"])
    documented = {}
    for names, *cells in (row.split(" | ") for row in rows):
        documented |= {name: cells for name in re.findall(r"`(.*?)`", names)}
    checked = {case.title: ["yes", *map(case.derivative_in, EVERYTHING)] for case in all_cases()}
    assert documented == checked
