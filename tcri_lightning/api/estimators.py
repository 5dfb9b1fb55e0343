"""The methods as scikit-learn estimators."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from tcri_lightning import algorithms
from tcri_lightning.api.options import named_class
from tcri_lightning.api.trainers import fitting_trainer
from tcri_lightning.core.tasks.imbalance import ClassWeight, Threshold, by_place
from tcri_lightning.datamodules import Table
from tcri_lightning.runs import predict

Array = NDArray[Any]
ENV, GROUP = "(env)", "(group)"


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """Reads `X` as `Table` does, with every column as a feature.

    Args:
        method: A method's name or class.
        backbone: As for the methods.
        max_steps: The optimizer steps. By default they follow the data.
        batch_size: Rows per environment in each step.
        method_args: Further arguments of the method.
        trainer_args: Further arguments of the Trainer.
        random_state: The seed.

    Attributes:
        model_: The trained LightningModule.
    """

    __metadata_request__fit: ClassVar = {"env": True, "group": False}
    task: ClassVar[Any]

    def __init__(
        self,
        method: str | type[algorithms.Algorithm] = "TCRI",
        backbone: Any = None,
        max_steps: int | None = None,
        batch_size: int | None = None,
        method_args: dict[str, Any] | None = None,
        trainer_args: dict[str, Any] | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.method, self.backbone, self.max_steps = method, backbone, max_steps
        self.batch_size, self.random_state = batch_size, random_state
        self.method_args, self.trainer_args = method_args, trainer_args

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        if not isinstance(X, pd.DataFrame):
            X = X.toarray() if hasattr(X, "toarray") else X
            X = check_array(X, dtype=None, ensure_all_finite="allow-nan")
        validate_data(self, X, reset=reset, skip_check_array=True)
        frame = pd.DataFrame(X).reset_index(drop=True)
        names = getattr(self, "feature_names_in_", [f"x{at}" for at in range(frame.shape[1])])
        return frame.set_axis(list(names), axis=1)

    def _method_options(self) -> dict[str, Any]:
        return self.method_args or {}

    def _fit(self, X: Any, y: Array, env: Any, group: Any) -> Self:
        frame = self._frame(X, reset=True)
        check_consistent_length(frame, y, env, group)
        targets = {f"(y{at})": column for at, column in enumerate(y.reshape(len(y), -1).T)}
        extra = {ENV: np.asarray(env).ravel() if env is not None else "all"}
        if group is not None:
            extra[GROUP] = np.asarray(group).ravel()
        seed = self.random_state or 0
        data = Table(
            frame.assign(**targets, **extra),
            list(targets),
            ENV,
            features=list(frame.columns),
            task=self.task,
            group=None if group is None else GROUP,
            batch_size=self.batch_size,
            seed=seed,
        )
        kind = named_class(self.method, algorithms, "method")
        model = kind(backbone=copy.deepcopy(self.backbone), **self._method_options())
        model.seed = seed
        options = {"max_steps": self.max_steps, "enable_progress_bar": False}
        trainer = fitting_trainer(options | (self.trainer_args or {}), model, data)
        with torch.random.fork_rng(devices=[]):
            trainer.fit(model, data)
        model.trainer = None
        self.model_, self.notes_ = model.eval(), data.notes
        return self

    def _predict(self, X: Any, prefix: str) -> Array:
        check_is_fitted(self)
        # A fold of a cross-validation must get a number for every row, so nothing is refused.
        frame = self._frame(X, reset=False)
        found = predict(self.model_, frame, allow_unseen=True, allow_units=True, allow_empty=True)
        for message in found.attrs["other_units"].values():
            warnings.warn(message, stacklevel=3)
        return np.asarray(found[[name for name in found if name.startswith(prefix)]])


class DGRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A method for one or several numbers a row.

    Examples:
        >>> DGRegressor(method="TCRI").fit(X, y, env=sites).predict(X_new)
    """

    task = "regression"

    def fit(self, X: Any, y: Any, env: Any = None, group: Any = None) -> Self:
        """Train. `env` is each row's environment, and `group` ties rows in the validation split."""
        y = check_array(y, ensure_2d=False, dtype=float)
        self._flat = y.ndim == 1
        return self._fit(X, y, env, group)

    def predict(self, X: Any) -> Array:
        """Predictions in the target's units."""
        found = self._predict(X, "prediction")
        return found[:, 0] if self._flat else found


class DGClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A method for one class a row, or for a matrix of 0 and 1 with a column per label.

    Args:
        class_weight: balanced, or a weight by class. For a matrix, by the column's number.
        threshold: As for the methods, with the same keys as `class_weight`.

    Attributes:
        threshold_: The threshold that `predict` uses, or None if it picks the likeliest of many.

    Examples:
        >>> DGClassifier(method="TCRI").fit(X, y, env=sites).predict_proba(X_new)
    """

    task = "classification"

    def __init__(
        self,
        method: str | type[algorithms.Algorithm] = "TCRI",
        backbone: Any = None,
        max_steps: int | None = None,
        batch_size: int | None = None,
        method_args: dict[str, Any] | None = None,
        trainer_args: dict[str, Any] | None = None,
        random_state: int | None = 0,
        class_weight: ClassWeight = None,
        threshold: Threshold = None,
    ) -> None:
        super().__init__(
            method, backbone, max_steps, batch_size, method_args, trainer_args, random_state
        )
        self.class_weight, self.threshold = class_weight, threshold

    def _method_options(self) -> dict[str, Any]:
        """The method knows classes and labels by their places."""
        options = dict(super()._method_options())
        for name, own in (("class_weight", self.class_weight), ("threshold", self.threshold)):
            given = options.get(name) if own is None else own
            if isinstance(given, Mapping):
                places = by_place(given, self.classes_.tolist(), "class")
                given = {f"(y{at})" if self._labels else at: v for at, v in places.items()}
            if given is not None:
                options[name] = float(given) if isinstance(given, np.floating) else given
        return options

    @property
    def threshold_(self) -> float | dict[Any, float] | None:
        check_is_fitted(self, "model_")
        found: float | dict[str, float] | None = self.model_.task.describe_threshold()
        if not isinstance(found, dict):
            return found
        return dict(zip(self.classes_.tolist(), found.values(), strict=True))

    def fit(self, X: Any, y: Any, env: Any = None, group: Any = None) -> Self:
        """Train. `env` is each row's environment, and `group` ties rows in the validation split."""
        check_classification_targets(y)
        y = np.asarray(y)
        self._labels = y.ndim == 2 and y.shape[1] > 1
        if self._labels:
            self.classes_ = np.arange(y.shape[1])
            return self._fit(X, y.astype(int), env, group)
        self.classes_, codes = np.unique(y.ravel(), return_inverse=True)
        return self._fit(X, codes, env, group)

    def predict_proba(self, X: Any) -> Array:
        """A column for each of `classes_`."""
        return self._predict(X, "p_")

    def predict(self, X: Any) -> Array:
        """The class that `threshold_` gives, or for each label whether it is set."""
        codes = self._predict(X, "prediction").astype(int)
        return codes if self._labels else self.classes_[codes[:, 0]]
