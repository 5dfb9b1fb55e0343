"""Real data with each environment held out in turn, and any method or LightGBM at its defaults."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tcri_lightning.datamodules import ImageFolders, Table

from benchmarks import harness, tables
from tcri_lightning import algorithms

BIKE = ["yr", "hr", "holiday", "weekday", "workingday", "weathersit"]
BIKE += ["temp", "atemp", "hum", "windspeed"]
SOURCES: dict[str, partial[Any]] = {
    "heart": partial(Table, target="disease", env="hospital"),
    "bike": partial(Table, target="cnt", env="season", features=BIKE),
    "wine": partial(Table, target="quality"),
    "pacs": partial(
        ImageFolders, frozen_backbone="timm/vit_small_patch14_dinov2.lvd142m", image_size=224
    ),
}


def _boosted(source: str, path: str, env: str, seed: int) -> dict[str, float]:
    if source == "pacs":
        raise SystemExit("LightGBM runs on the tables only.")
    kind = "classification" if source == "heart" else "regression"
    task = SOURCES[source].keywords | {"path": Path(path), "task": kind, "test_envs": [env]}
    [error] = tables.boosted("LightGBM", task, seed)
    return {"rmse": error**0.5} if kind == "regression" else {"accuracy": 1 - error}


def scores(source: str, path: str, method: str, env: str, seed: int) -> dict[str, float]:
    """The scores on one held-out environment."""
    if method == "LightGBM":
        return _boosted(source, path, env, seed)
    run = harness.run(
        getattr(algorithms, method), partial(SOURCES[source], path, test_envs=[env]), seed
    )
    if run.model.task.regression:
        return {"rmse": run.test("mse") ** 0.5}
    return {metric: run.test(metric) for metric in ("accuracy", "auroc")}


def main() -> None:
    """Print each method's scores by held-out environment, as means over seeds."""
    parser = harness.parser(__doc__)
    parser.add_argument("source", choices=SOURCES)
    parser.add_argument("path")
    parser.add_argument("--models", nargs="+", default=["ERM", "IRM", "TCRI"])
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + (options.seeds or 3))
    envs = SOURCES[options.source](options.path).env_names("train")
    print(*envs)
    for method in options.models:
        jobs = [(options.source, options.path, method, env, seed) for env in envs for seed in seeds]
        found = harness.each(scores, jobs, options.workers)
        for metric in found[0]:
            values = np.reshape([each[metric] for each in found], (len(envs), -1))
            by_env, by_seed = values.mean(1).round(3), values.mean(0).round(3)
            print(
                f"{method} {metric}: {by_env}; mean {values.mean():.3f}; seeds {by_seed}",
                flush=True,
            )


if __name__ == "__main__":
    main()
