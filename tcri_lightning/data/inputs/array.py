"""Arrays of one shape."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tcri_lightning.data.inputs.base import Cells, Inputs, NewData, Request
from tcri_lightning.data.tables import amounts
from tcri_lightning.errors import UserError, require

ROWS = 256


class ArrayInputs(Inputs):
    """Tensors that a model takes as they are."""

    kind = "array"
    meaning = "The arrays as they were given in training."

    def read(self, request: Request) -> NewData:
        source, carry = request.source, request.carry
        shape, names, carried = self.spec["input_shape"], self.spec["columns"], {}
        if not isinstance(source, pd.DataFrame) and Path(source).suffix == ".npy":
            require(not carry, "Carrying a column through needs a table as the input.")
            try:
                values = np.load(source).astype(float)
            except (OSError, ValueError, EOFError) as error:
                raise UserError(f"Cannot read {source}: {error}") from error
        else:
            require(
                names, f"This model takes arrays. Give a .npy file of shape {['rows', *shape]}."
            )
            sheet = request.sheet(names)
            values = np.stack([amounts.numbers(sheet, name)[0] for name in names], 1)
            carried = request.carried(sheet)
        require(
            list(values.shape[1:]) == shape and len(values) and np.isfinite(values).all(),
            f"The input must be finite numbers of shape {['rows', *shape]}, with none missing.",
        )
        x = torch.tensor(values, dtype=self.example().dtype)
        if len(shape) != 1:
            return NewData(x.split(ROWS), carried)
        cells = Cells(x, names or [str(at) for at in range(shape[0])])
        return NewData(x.split(ROWS), carried, cells=cells)

    def example(self) -> Tensor:
        dtype = torch.long if self.state.get("integers") else torch.float32
        return torch.zeros(2, *self.spec["input_shape"], dtype=dtype)
