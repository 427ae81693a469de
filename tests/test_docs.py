"""The manual's examples run, and its links and signatures are true."""

import inspect
import re

import pytest
from support import ROOT, make_folder, run

import onecopy

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "examples/README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{page}.md"
            for page in (
                "run",
                "guide",
                "loader",
                "fuse",
                "lists",
                "images",
                "storage",
                "shards",
                "open",
                "memoize",
                "sharing",
            )
        ),
        "docs/datasets.md",
        "docs/recipes.md",
    ],
)
def test_a_pages_examples_run_in_order(page, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    make_folder(tmp_path / "data" / "train")
    (tmp_path / "page.py").write_text("\n".join([*blocks, f"print({len(blocks)}, 'blocks ran')"]))
    assert re.search(r"[1-9]\d* blocks ran\n$", run("page.py", cwd=tmp_path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


def test_pages_that_the_code_names_exist():
    files = [
        path for top in ("src", "tests", "benchmarks", "examples") for path in (ROOT / top).rglob("*.py")
    ]
    named = {name for path in files for name in re.findall(r"\bdocs/\w+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_reference_has_every_public_name_and_only_real_arguments():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in onecopy.__all__ if name not in text] == []
    signatures = re.findall(r"^(\w+)\((.*?)\)(?: ->| +#|$)", text, re.DOTALL | re.MULTILINE)
    assert {name for name, _ in signatures} >= {name for name in onecopy.__all__ if name.islower()}
    for name, arguments in signatures:
        real = inspect.signature(getattr(onecopy, name)).parameters
        assert set(re.findall(r"(\w+)=", arguments)) <= set(real), name
