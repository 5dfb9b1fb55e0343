"""How a network is put together for some data."""

from dataclasses import dataclass

import torch
from torch import nn

from tcri_lightning.backbones import Backbone
from tcri_lightning.core.batches import EnvBatch
from tcri_lightning.core.spec import Spec, code_inputs
from tcri_lightning.models.network import Front, Network, feature_width


@dataclass
class Blueprint:
    """Makes networks of one family.

    Attributes:
        outputs: The width of a prediction.
        standardize: Whether flat inputs are standardised, if the family lets them be.
        width: The backbone's features. The first network measures them, unless they are known.
    """

    spec: Spec
    family: Backbone
    outputs: int
    standardize: bool
    width: int | None = None

    def network(self, backbone: nn.Module | None = None, sample: EnvBatch | None = None) -> Network:
        """A network to train on rows like `sample`, or without one, for a checkpoint to fill."""
        shape, family = self.spec["input_shape"], self.family
        if backbone is None:
            backbone = family.build(shape, self.outputs, download=sample is not None)
        # Token numbers are no quantities, except to a network of ours that would read them as such.
        tokens = self.spec["inputs"].get("integers") and not family.dense
        front: nn.Module = nn.Identity()
        if family.standardizes and self.standardize and len(shape) == 1 and not tokens:
            front = Front(shape[0])
            if sample is not None:
                front.fit(sample.x, family.linear, code_inputs(self.spec))
        if sample is not None and len(shape) == 1:
            family.meet(backbone, front(sample.x))
        if self.width is None:
            dtype = torch.long if tokens else torch.get_default_dtype()
            example = sample.x[0] if sample and not shape else torch.zeros(2, *shape, dtype=dtype)
            self.width = feature_width(backbone, example)
        return Network(front, backbone, family.head(self.width, self.outputs))
