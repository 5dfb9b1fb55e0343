"""The kinds of input that a trained model can be given, one to a file."""

from tcri_lightning.core.discovery import import_all
from tcri_lightning.data.inputs.base import Cells, Inputs, NewData, Request, Source, inputs_of

import_all(__name__)

__all__ = ["Cells", "Inputs", "NewData", "Request", "Source", "inputs_of"]
