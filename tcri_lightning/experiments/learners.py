"""scikit-learn's models in the manner of our networks: flat inputs in, a task's outputs out."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from torch import Tensor

from tcri_lightning.core.tasks import Task
from tcri_lightning.core.tasks.cells import Array

Predict = Callable[[Tensor], Tensor]
ROUNDS, MIN_ROUNDS, MAX_TREES = 100, 5, 1_000
MAX_TREE_INPUTS = 256
NEVER = -30.0
"""The log-probability of a class that a learner never saw."""


def linear(task: Task, x: Array, y: Tensor, scaled: bool, seed: int) -> Predict:
    """Ridge or logistic regression, on inputs that are standardised unless they are `scaled`."""

    def make() -> Any:
        model = Ridge() if task.regression else LogisticRegression(max_iter=200)
        return model if scaled else make_pipeline(StandardScaler(), model)

    return _fit(make, task, x, y)


def boosting(task: Task, x: Array, y: Tensor, scaled: bool, seed: int) -> Predict:
    """Histogram gradient boosting with its defaults, cut down where it would take minutes.

    Many outputs get fewer and larger rounds, and of very many inputs it reads those that are most
    correlated with the target.
    """
    rounds = min(ROUNDS, max(MIN_ROUNDS, MAX_TREES // task.outputs))
    kind = HistGradientBoostingRegressor if task.regression else HistGradientBoostingClassifier
    options: dict[str, Any] = {"max_iter": rounds, "learning_rate": min(0.3, 10 / rounds)}
    # Its own validation split fails on a class of one row.
    options |= {"early_stopping": False, "random_state": seed}
    read = np.arange(x.shape[1])
    if len(read) > MAX_TREE_INPUTS:
        standard = torch.from_numpy(StandardScaler().fit_transform(x)).double()
        strength = (task.as_outputs(y).T @ standard).square().sum(0)
        read = strength.topk(MAX_TREE_INPUTS).indices.sort().values.numpy()
    select = FunctionTransformer(lambda inputs: inputs[:, read])
    return _fit(lambda: make_pipeline(select, kind(**options)), task, x, y)


def _fit(make: Callable[[], Any], task: Task, x: Array, y: Tensor) -> Predict:
    """A model for each target, from encoded targets."""
    columns, models = y.reshape(len(y), -1).T.numpy(), []
    for column in columns:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            models.append(make().fit(x, column) if np.ptp(column) else None)

    def one(model: Any, column: Array, inputs: Array) -> Array:
        if task.regression:
            values = model.predict(inputs) if model else np.full(len(inputs), column[0])
            return np.asarray(values[:, None])
        logits = np.full((len(inputs), len(task.classes) or 2), NEVER)
        if model is None:
            logits[:, column[0]] = 0
        else:
            found = model.decision_function(inputs)
            found = np.stack([0 * found, found], 1) if found.ndim == 1 else found
            logits[:, model.classes_] = found - found.max(1, keepdims=True)
        return logits if task.classes else np.diff(logits)

    def predict(inputs: Tensor) -> Tensor:
        each = [one(*pair, inputs.numpy()) for pair in zip(models, columns, strict=True)]
        return torch.from_numpy(np.concatenate(each, 1)).double()

    return predict
