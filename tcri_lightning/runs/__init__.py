"""The run folder: saving, resuming, loading, predicting and exporting."""

from typing import TYPE_CHECKING

from tcri_lightning.lazy import lazy_names

if TYPE_CHECKING:
    from tcri_lightning.runs.board import Board as Board
    from tcri_lightning.runs.board import BoardLogger as BoardLogger
    from tcri_lightning.runs.exporting import export as export
    from tcri_lightning.runs.loading import load as load
    from tcri_lightning.runs.predicting import predict as predict
    from tcri_lightning.runs.saving import SaveRun as SaveRun
else:
    __all__, __getattr__ = lazy_names(
        __name__,
        {
            "board": "Board BoardLogger",
            "exporting": "export",
            "loading": "load",
            "predicting": "predict",
            "saving": "SaveRun",
        },
    )
