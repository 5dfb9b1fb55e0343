"""The predictor alone, for programs that do not have this package."""

import copy
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.data.images.frozen import image_shape
from tcri_lightning.data.rows import compact_dtype
from tcri_lightning.data.tables.schema import raw_dtype
from tcri_lightning.errors import import_extra, require
from tcri_lightning.files import replacing, write_json
from tcri_lightning.runs.inputs import preprocessing
from tcri_lightning.types import FORMAT

MEANINGS = {
    "table": "One value per column, in order: a number in its own units; a time of day in hours; "
    "a boolean as 0 or 1; a date as days since 1970-01-01 UTC; a category as its index in "
    "categories, matched in lower case. Missing values and unseen categories are NaN.",
    "images": "RGB in [0, 1], upright, stretched to the input's size by antialiased bilinear "
    "interpolation. If bands lists ranges, a TIFF's bands in place of RGB, each scaled so that its "
    "range becomes 0 to 1, and cut off at -1 and 2.",
    "array": "The arrays as they were given in training.",
}


class Deployed(nn.Module):
    """Preprocessing, the predicting network, and the way back to the user's units."""

    def __init__(self, model: Algorithm) -> None:
        super().__init__()
        self.prepare, self.task = preprocessing(model), model.task
        self.network = copy.deepcopy(model.network).cpu().float()
        self.dtype = compact_dtype(self.task.mean, self.task.scale)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.task.decode(self.network(self.prepare(inputs)).to(self.dtype))


def _example(model: Algorithm) -> Tensor:
    inputs = model.spec["inputs"]
    if inputs["kind"] == "table":
        return torch.zeros(2, len(inputs["columns"]), dtype=raw_dtype(inputs["columns"]))
    shape = image_shape(inputs) if "size" in inputs else model.spec["input_shape"]
    return torch.zeros(2, *shape, dtype=torch.long if inputs.get("integers") else torch.float32)


def _description(model: Algorithm, example: Tensor) -> dict[str, Any]:
    spec, columns = model.spec, model.spec["inputs"].get("columns", [])
    return {
        "format": FORMAT,
        "task": spec["task"],
        "classes": spec["classes"],
        "columns": [column["name"] for column in columns] or spec["columns"],
        "kinds": {column["name"]: column["kind"] for column in columns},
        "categories": {c["name"]: c["levels"] for c in columns if c["kind"] == "category"},
        "units": {c["name"]: c["unit"] for c in columns if "unit" in c},
        "bands": spec["inputs"].get("bands") or [],
        "input": {
            "name": "inputs",
            "shape": ["rows", *example.shape[1:]],
            "dtype": str(example.dtype).removeprefix("torch."),
            "meaning": MEANINGS[spec["inputs"]["kind"]],
        },
        "output": {"name": "probabilities" if spec["classes"] else "prediction"},
    }


def export(model: Algorithm, output: str | Path) -> list[Path]:
    """Write `<name>.onnx`, the `torch.export` program `<name>.pt2`, and `<name>.json`.

    Both programs take any number of rows. The JSON file describes their input and output.

    Returns:
        The three paths.
    """
    path = Path(output).expanduser()
    require(path.suffix == ".onnx", f"The output must end in .onnx, and is {path}.")
    paths = [path.with_suffix(suffix) for suffix in (".onnx", ".pt2", ".json")]
    require(
        not paths[2].exists() or b'"meaning"' in paths[2].read_bytes(),
        f"{paths[2]} exists and is not from an export. Choose another output.",
    )
    import_extra("onnxscript", "export")
    example = _example(model)
    description = _description(model, example)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        rows = {0: torch.export.Dim("rows")}
        program = torch.export.export(Deployed(model).eval(), (example,), dynamic_shapes=(rows,))
        names = [description["output"]["name"]]
        onnx = torch.onnx.export(program, input_names=["inputs"], output_names=names, verbose=False)
    assert onnx is not None
    with replacing(paths[0]) as first, replacing(paths[1]) as second, second.open("wb") as stream:
        first.write_bytes(onnx.model_proto.SerializeToString())
        torch.export.save(program, stream)
    write_json(paths[2], description)
    return paths
