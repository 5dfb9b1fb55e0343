"""Networks that turn inputs into features, one family to a file."""

from tcri_lightning.backbones.base import Backbone, default_backbone
from tcri_lightning.backbones.cnn import CNN
from tcri_lightning.backbones.linear import Linear
from tcri_lightning.backbones.mlp import MLP
from tcri_lightning.backbones.own import CUSTOM, find_backbone, import_backbone, is_import_path
from tcri_lightning.backbones.pretrained import Timm
from tcri_lightning.core.discovery import import_all

import_all(__name__)

__all__ = [
    "CNN",
    "CUSTOM",
    "MLP",
    "Backbone",
    "Linear",
    "Timm",
    "default_backbone",
    "find_backbone",
    "import_backbone",
    "is_import_path",
]
