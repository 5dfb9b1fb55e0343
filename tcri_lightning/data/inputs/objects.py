"""Inputs that only the user's own code can make: dicts, tuples and uneven sequences."""

from torch import Tensor

from tcri_lightning.data.inputs.base import Inputs, NewData, Request
from tcri_lightning.errors import UserError


class ObjectInputs(Inputs):
    """Whatever a Dataset and its `collate_fn` give."""

    kind = "objects"
    meaning = "Batches as the training data collated them."

    def read(self, request: Request) -> NewData:
        raise UserError("This model's inputs are not files. Use trainer.predict(model, loader).")

    def example(self) -> Tensor:
        raise UserError(
            "This model's inputs are not one tensor of a fixed shape. Export model.network with "
            "torch.export and an example of your own."
        )
