"""How often do the tests cry "shift" where nothing shifts?"""

import numpy as np
import torch

from benchmarks import harness
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import task_like
from tcri_lightning.shift.search import find_shift
from tcri_lightning.shift.subsets import Evidence

SETTINGS = {
    "10 rows a patient": {"sites": 4, "rows": 500, "group": 10},
    "50 sites of 8 rows": {"sites": 50, "rows": 8},
    "200 sites of 10 rows": {"sites": 200, "rows": 10},
    "log-normal noise": {"sites": 10, "rows": 30, "skewed": 1},
    "noise grows with the input, 600 rows": {"sites": 3, "rows": 200, "growing": 1},
    "noise grows with the input, 3,000 rows": {"sites": 3, "rows": 1000, "growing": 1},
    "a class in one row of 100": {"sites": 6, "rows": 100, "rare": 1},
}


def alarms(name: str, seed: int) -> tuple[bool, bool, bool]:
    """Whether the search sees a shift, whether it drops anything, and whether the gap sees one."""
    setting, rng = SETTINGS[name], np.random.default_rng([seed, list(SETTINGS).index(name)])
    count, size = setting["sites"] * setting["rows"], setting.get("group", 1)
    env, group = np.arange(count) // setting["rows"], np.arange(count) // size
    x, noise = (
        (rng.normal(size=(count, width)) + rng.normal(size=(count, width))[group * size]) / 2**0.5
        if size > 1
        else rng.normal(size=(count, width))
        for width in (3, 1)
    )
    if "skewed" in setting:
        noise = np.exp(noise) - np.exp(0.5)
    if "growing" in setting:
        x = x * (1 + env[:, None] / 2)
        noise = noise * np.abs(x.sum(1, keepdims=True)) / 2
    truth = torch.tensor(x.sum(1, keepdims=True))
    y = (truth + torch.tensor(noise))[:, 0]
    if "rare" in setting:
        truth = torch.cat([0 * truth, truth - 6], 1)
        y = torch.tensor(rng.random(count) < truth.softmax(1)[:, 1].numpy()).long()
    sites, cluster = torch.tensor(env), torch.tensor(group) if size > 1 else None
    task = task_like(truth, y)
    found = find_shift(Evidence(torch.tensor(x), y, sites, cluster, task, []))
    return (
        found.differ,
        found.divides,
        not Outputs(truth, y, sites, task, cluster).gap().within_noise,
    )


def main() -> None:
    """Print each setting's rates."""
    options = harness.parser(__doc__).parse_args()
    seeds = range(options.first_seed, options.first_seed + (options.seeds or 500))
    for name in SETTINGS:
        rates = np.mean(harness.each(alarms, [(name, seed) for seed in seeds], options.workers), 0)
        print("{}: differ {:.1%}, dropped {:.1%}, gap {:.1%}".format(name, *rates), flush=True)


if __name__ == "__main__":
    main()
