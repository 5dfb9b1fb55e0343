"""The examples in the README and the manual, and the notebooks, at a small size.

A comment just above a code block says why it cannot run here.
"""

import re
import shlex

import nbclient
import nbformat
import pytest
from helpers import ROOT, patients

import tcri_lightning
from tcri_lightning.api import trainers
from tcri_lightning.backbones import ensemble

BLOCK = re.compile(r"(?<!-->\n)^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(p.read_text("utf-8"))
]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tcri, monkeypatch):
    monkeypatch.setattr(trainers, "DEFAULT_STEPS", 10)
    monkeypatch.setattr(ensemble, "MOST_STEPS", 20)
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


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, request):
    book = nbformat.read(path, as_version=4)
    settings = book.cells[1]
    assert "STEPS" in settings.source
    small = {"ROWS": 200, "STEPS": 20, "TRIALS": 1, "SEEDS": 1}
    if "PHOTOS" in settings.source:
        photos, (name, weights) = map(request.getfixturevalue, ("photos", "tiny_timm"))
        frozen = {"frozen_backbone": name, "frozen_weights": str(weights), "cache": "features"}
        small |= {"PHOTOS": str(photos), "CLASSES": ["blue", "red"]}
        small["FROZEN"] = frozen | {"image_size": 32}
    settings.source = f"globals().update({small!r})"
    nbclient.execute(book, timeout=600)
    assert any("image/png" in output.get("data", {}) for output in outputs(book))


def outputs(book):
    return [output for cell in book.cells for output in cell.get("outputs", [])]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_saved_with_small_clean_outputs(path):
    book = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in book.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)), "Run all cells once, in order."
    assert outputs(book) and path.stat().st_size < 150_000
    for output in outputs(book):
        assert output.output_type != "error" and output.get("name") != "stderr"
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"(?<![\w.])/\w+/", text), "An output holds an absolute path."


def test_the_reference_says_what_imports_from_the_root():
    preface, entries = (ROOT / "docs/api.md").read_text("utf-8").split("##", 1)
    names = set(re.findall(r"^::: .*\.(\w+)$", entries, re.MULTILINE))
    exceptions = set(re.findall(r"`([A-Z]\w+)`", preface))
    assert names - set(tcri_lightning.__all__) == exceptions
    assert set(tcri_lightning.__all__) - names == {"UserError"}
