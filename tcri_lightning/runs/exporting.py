"""The predictor alone, for programs that do not have this package."""

import copy
import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.core.spec import FORMAT
from tcri_lightning.data.inputs import inputs_of
from tcri_lightning.errors import import_extra, require
from tcri_lightning.files import replacing, write_json
from tcri_lightning.progress import working


class Deployed(nn.Module):
    """Preprocessing, the predicting network, and the way back to the user's units."""

    def __init__(self, model: Algorithm) -> None:
        super().__init__()
        self.prepare, self.task = inputs_of(model.spec).module(model.frozen), model.task
        self.network = copy.deepcopy(model.whole_network()).cpu().float()
        self.dtype = self.task.export_dtype()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.task.decode(self.network(self.prepare(inputs)).to(self.dtype))


def _description(model: Algorithm, example: Tensor) -> dict[str, Any]:
    spec, inputs = model.spec, inputs_of(model.spec)
    return {
        "format": FORMAT,
        "task": spec["task"],
        "classes": spec["classes"],
        "targets": {name: part["classes"] for name, part in spec.get("targets", {}).items()},
        "threshold": model.task.describe_threshold(),
        **({"adaptation": asdict(model.adaptation)} if model.adaptation else {}),
        **inputs.describe(),
        "input": {
            "name": "inputs",
            "shape": ["rows", *example.shape[1:]],
            "dtype": str(example.dtype).removeprefix("torch."),
            "meaning": inputs.meaning,
        },
        "output": {"name": "prediction" if model.task.regression else "probabilities"},
    }


@working("Exporting")
def export(model: Algorithm, output: str | Path) -> list[Path]:
    """Write `<name>.onnx`, the `torch.export` program `<name>.pt2`, and `<name>.json`.

    Both programs take any number of rows. The JSON file describes their input and output, and the
    ONNX file holds the same entries as metadata, each as JSON text.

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
    example = inputs_of(model.spec).example()
    description = _description(model, example)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        rows = {0: torch.export.Dim("rows")}
        program = torch.export.export(Deployed(model).eval(), (example,), dynamic_shapes=(rows,))
        names = [description["output"]["name"]]
        onnx = torch.onnx.export(program, input_names=["inputs"], output_names=names, verbose=False)
    assert onnx is not None
    onnx.model.metadata_props.update({key: json.dumps(v) for key, v in description.items()})
    with replacing(paths[0]) as first, replacing(paths[1]) as second, second.open("wb") as stream:
        first.write_bytes(onnx.model_proto.SerializeToString())
        torch.export.save(program, stream)
    write_json(paths[2], description)
    return paths
