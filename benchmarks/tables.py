"""Our defaults beside LightGBM's and CatBoost's on real tables: test errors and CPU seconds.

It needs lightgbm and catboost. All run on one thread, and all times include reading the file.
"""

import time
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
import torch
from tcri_lightning.datamodules import Table

from benchmarks import harness
from tcri_lightning.algorithms import ERM, TCRI

MODELS = ["LightGBM", "CatBoost", "ERM", "TCRI"]
MANY_CLASSES_ITERATIONS = 200
"""CatBoost's default 1,000 would take minutes, and flatter our time."""


def read_frame(task: dict[str, Any]) -> tuple[pd.DataFrame, Any, Any]:
    """Inputs, targets and environments, read without this package."""
    path = task["path"]
    if isinstance(path, pd.DataFrame):
        frame = path.copy()
    elif path.is_dir():
        files = sorted(path.glob("*.csv"))
        frame = pd.concat([pd.read_csv(f, sep=";").assign(env=f.stem) for f in files])
    else:
        frame = pd.read_csv(path, na_values="?")
    y, env = frame.pop(task["target"]), frame.pop(task.get("env", "env")).astype(str)
    return frame[task.get("features", frame.columns)], y.to_numpy(), env.to_numpy()


def boosted(name: str, task: dict[str, Any], seed: int) -> list[float]:
    """LightGBM's or CatBoost's MSE or error rate in each test environment."""
    x, y, env = read_frame(task)
    text, regression = (
        list(x.select_dtypes(exclude=["number", "bool"])),
        task["task"] == "regression",
    )
    x[text] = x[text].fillna("missing").astype("category")
    options: dict[str, Any] = {"n_jobs": 1, "verbose": -1}
    if name == "CatBoost":
        options = {"thread_count": 1, "verbose": 0, "cat_features": text}
        options["allow_writing_files"] = False
        if not regression and len(set(y)) > 2:
            options["iterations"] = MANY_CLASSES_ITERATIONS
    prefix = "LGBM" if name == "LightGBM" else name
    kind = getattr(
        import_module(name.lower()), prefix + ("Regressor" if regression else "Classifier")
    )
    held = np.isin(env, task["test_envs"])
    predicted = kind(random_state=seed, **options).fit(x[~held], y[~held]).predict(x[held]).ravel()
    errors = (predicted - y[held]) ** 2 if regression else predicted != y[held]
    return [float(errors[env[held] == site].mean()) for site in task["test_envs"]]


def _ours(name: str, task: dict[str, Any], seed: int) -> list[float]:
    # TCRI needs two training environments.
    lone = task["path"].is_dir() and len(list(task["path"].iterdir())) - len(task["test_envs"]) < 2
    run = harness.run(ERM if name == "ERM" or lone else TCRI, partial(Table, **task), seed)
    if run.model.task.regression:
        return list(run.test("mse", "envs").values())
    return [1 - accuracy for accuracy in run.test("accuracy", "envs").values()]


def measure(task: dict[str, Any], seed: int, models: list[str]) -> list[tuple[float, float, float]]:
    """Each model's mean and worst test error, and its CPU seconds."""
    torch.set_num_threads(1)
    found = []
    for name in models:
        ours = name in ("ERM", "TCRI")
        if not ours:
            import_module(name.lower())
        start = time.process_time()
        errors = (_ours if ours else boosted)(name, task, seed)
        found.append((float(np.mean(errors)), max(errors), time.process_time() - start))
    return found


def main() -> None:
    """Print each table's figures as means over seeds, then geometric means of their ratios."""
    options, tasks = harness.real_tables(__doc__)
    seeds, rows = range(options.first_seed, options.first_seed + (options.seeds or 3)), []
    print("table", *(f"{name}: mean, worst, seconds" for name in MODELS), sep=" | ")
    for name, task in tasks.items():
        jobs = [(task, seed, MODELS) for seed in seeds]
        rows.append(np.mean(harness.each(measure, jobs, options.workers), 0))
        cells = ("{:.4g}, {:.4g}, {:.2f}".format(*own) for own in rows[-1])
        print(name, *cells, sep=" | ", flush=True)
    means = dict(zip(MODELS, np.exp(np.log(rows).mean(0)), strict=True))
    for name in MODELS[1:]:
        mean, worst, _ = means[name] / means["LightGBM"]
        seconds = means[name][2] / means["CatBoost"][2]
        print(
            f"{name}: over LightGBM {mean:.3f}, worst {worst:.3f}; time over CatBoost {seconds:.2f}"
        )
    print(f"TCRI's time over ERM's: {means['TCRI'][2] / means['ERM'][2]:.2f}")


if __name__ == "__main__":
    main()
