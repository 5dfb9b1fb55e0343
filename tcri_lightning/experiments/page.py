"""A self-contained HTML page of tables and plots."""

import base64
import io
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib
from matplotlib.figure import Figure

from tcri_lightning.files import write_text


class Section(NamedTuple):
    """A heading, with any of paragraphs, a table whose first row is its header, and a plot."""

    title: str
    text: str | list[str] = ""
    rows: list[list[str]] | None = None
    plot: str | None = None
    numbers: bool = True


def plot_text(text: str) -> str:
    """A user's name for a plot, in which dollar signs would start a formula."""
    return text.replace("$", r"\$")


def embedded(figure: Figure) -> str:
    """A plot as a data URL. Its text stays text, so the browser finds a font for any script."""
    svg = io.BytesIO()
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "tcri", "svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def write_page(path: Path, title: str, lead: list[str], sections: list[Section]) -> None:
    """Write the page, with all text escaped."""
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    write_text(path, template.render(title=title, lead=lead, sections=sections))
