"""Domain generalization on PyTorch Lightning.

Names load on first use, because importing Lightning takes seconds and `tcri --help` needs none.
"""

from typing import TYPE_CHECKING

from tcri_lightning.lazy import lazy_names

if TYPE_CHECKING:
    from tcri_lightning import functional as functional
    from tcri_lightning.algorithms import *  # noqa: F403
    from tcri_lightning.api.calls import Comparison as Comparison
    from tcri_lightning.api.calls import Run as Run
    from tcri_lightning.api.calls import adapt as adapt
    from tcri_lightning.api.calls import audit as audit
    from tcri_lightning.api.calls import compare as compare
    from tcri_lightning.api.calls import fit as fit
    from tcri_lightning.api.checking import check as check
    from tcri_lightning.api.estimators import DGClassifier as DGClassifier
    from tcri_lightning.api.estimators import DGRegressor as DGRegressor
    from tcri_lightning.api.explaining import Explanation as Explanation
    from tcri_lightning.api.explaining import explain as explain
    from tcri_lightning.datamodules import *  # noqa: F403
    from tcri_lightning.errors import UserError as UserError
    from tcri_lightning.runs import *  # noqa: F403
    from tcri_lightning.shift.loss import TCRILoss as TCRILoss

_NAMES = {
    "algorithms": "Algorithm CORAL DANN EQRM ERM Envs Fishr GroupDRO IBIRM IRM MMD Mixup "
    "PenalizedAlgorithm TCRI VREx ANDMask Anchor CDANN DFR Fish IGA MLDG RDM SD "
    "GradientAlgorithm Passes",
    "api.calls": "Comparison Run adapt audit compare fit",
    "api.checking": "check",
    "api.estimators": "DGClassifier DGRegressor",
    "api.explaining": "Explanation explain",
    "datamodules": "CausalChain ColoredMNIST FromDatasets ImageFolders LinearUnitTest "
    "MultiEnvDataModule RotatedMNIST Rows Shortcuts Spawrious Table WILDS",
    "errors": "UserError",
    "functional": "functional",
    "runs": "Board BoardLogger SaveRun export load predict",
    "shift.loss": "TCRILoss",
}
__all__, __getattr__ = lazy_names(__name__, _NAMES)


def __dir__() -> list[str]:
    return sorted(__all__)
