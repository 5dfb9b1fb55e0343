"""The examples in the README and the manual, and the notebooks, at a small size.

A comment just above a code block says why it cannot run here.
"""

import re
import shlex

import nbclient
import nbformat
import pytest
from helpers import ROOT, patients

from tcri_lightning.api import trainers

BLOCK = re.compile(r"(?<!-->\n)^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(p.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tcri, monkeypatch):
    monkeypatch.setattr(trainers, "DEFAULT_STEPS", 10)
    table = patients().rename(columns={"site": "hospital", "ill": "disease"})
    table.to_csv("patients.csv", index=False)
    table.drop(columns=["hospital", "disease"]).to_csv("new.csv", index=False)
    ran = 0
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, {"__name__": "example"})
            ran += 1
        for line in re.findall(r"^tcri (.*)", code.replace("\\\n", ""), re.MULTILINE):
            words = shlex.split(line, comments=True)
            tcri(*words, *["--workers=1"] * (words[0] == "compare"))
            ran += 1
    assert ran


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, fake_mnist):
    book = nbformat.read(path, as_version=4)
    assert book.cells[1].source.startswith("STEPS")
    book.cells[1].source = f"STEPS, SEEDS, TRIALS, ROOT = 20, 1, 1, {str(fake_mnist)!r}"
    nbclient.execute(book, timeout=600)
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
