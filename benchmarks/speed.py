"""Training speed beside a bare PyTorch loop, DomainBed and the authors' TCRI.

Contenders take turns, round after round, and each line gives the median of the rounds' ratios.
Our side is the real Trainer, with TensorBoard logging and the callbacks of `tcri fit`.
"""

import argparse
import importlib
import itertools
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tcri_lightning.datamodules import FromDatasets
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from tcri_lightning import functional
from tcri_lightning.algorithms import ERM, IRM, TCRI, Algorithm
from tcri_lightning.api.trainers import Progress, quiet_lightning
from tcri_lightning.runs import Board, SaveRun

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Timer = Callable[[], float]
PEER_SETTINGS = {
    **{"lr": 1e-3, "weight_decay": 0.0, "nonlinear_classifier": False},
    **{"mlp_width": 128, "mlp_depth": 3, "mlp_dropout": 0.0},
    **{"irm_lambda": 100.0, "irm_penalty_anneal_iters": 0},
    **{"tcri_alpha": 1.0, "tcri_beta": 100.0, "tcri_beta_anneal_iters": 10**9},
}


class Work(NamedTuple):
    """The size of a step, and how many to time."""

    shape: tuple[int, ...]
    envs: int
    batch: int
    steps: int
    shifts: bool = False

    def data(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Random inputs of two classes. If it `shifts`, one is an effect of differing strength."""
        x = torch.randn(self.envs, 8 * self.batch, *self.shape, generator=torch.manual_seed(0))
        y = (x.flatten(2)[..., 0] + torch.randn(x.shape[:2]) / 2 > 0).long()
        if self.shifts:
            x.flatten(2)[..., 1] += y * torch.linspace(-1, 4, self.envs)[:, None]
        return {str(env): rows for env, rows in enumerate(zip(x, y, strict=True))}


def now() -> float:
    """The time, once the device has caught up. One thread's is CPU time, which is steadier."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()


def peer(checkout: Path) -> tuple[ModuleType, ModuleType]:
    """A checkout's algorithms and loaders. Both peers call their package domainbed."""
    for name in [name for name in sys.modules if name.startswith("domainbed")]:
        del sys.modules[name]
    sys.path.insert(0, str(next(checkout.glob("**/domainbed"), checkout).parent))
    importlib.invalidate_caches()
    names = ("domainbed.algorithms", "domainbed.lib.fast_data_loader")
    algorithms, loaders = map(importlib.import_module, names)
    sys.path.pop(0)
    return algorithms, loaders


def per_call(step: Callable[[], object], count: int, clock: Timer = now) -> float:
    """The mean seconds of a call, after one to warm up."""
    step()
    start = clock()
    for _ in range(count):
        step()
    return (clock() - start) / count


def theirs(modules: tuple[ModuleType, ModuleType], name: str, work: Work, loading: bool) -> float:
    """A peer's step, with its loaders or on one batch that is already on the device."""
    algorithm = getattr(modules[0], name)(work.shape, 2, work.envs, PEER_SETTINGS).to(DEVICE)
    sets = [TensorDataset(*env) for env in work.data().values()]
    loaders = [modules[1].InfiniteDataLoader(rows, None, work.batch, 0) for rows in sets]
    batches: Iterator[Any] = (
        [(x.to(DEVICE), y.to(DEVICE)) for x, y in step] for step in zip(*loaders, strict=True)
    )
    batches = batches if loading else itertools.repeat(next(batches))
    return per_call(lambda: algorithm.update(next(batches)), work.steps)


def bare(trunk: Callable[[], nn.Module], work: Work) -> float:
    """ERM in plain PyTorch, on rows drawn from tensors in memory."""
    network = nn.Sequential(trunk(), nn.Linear(128, 2)).to(DEVICE)
    optimizer, envs = torch.optim.Adam(network.parameters()), list(work.data().values())

    def step() -> None:
        rows = torch.randint(8 * work.batch, [work.batch])
        x, y = (torch.cat([env[part][rows] for env in envs]).to(DEVICE) for part in (0, 1))
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()

    return per_call(step, work.steps)


class Clock(lightning.Callback):
    """Notes when each step ends."""

    def __init__(self, steps: int) -> None:
        self.marks, self.times = (3, steps + 3), [0.0, 0.0]

    def on_train_batch_end(self, trainer: lightning.Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step in self.marks:
            self.times[self.marks.index(trainer.global_step)] = now()


def ours(
    model: Callable[[], Algorithm], work: Work, precision: Any = "32-true", schedule: str = ""
) -> float:
    """Our step, loading and logging included. As on the peers' side, validation is not."""
    clock, bar, built = Clock(work.steps), Progress(), model()
    bar.disable()
    with tempfile.TemporaryDirectory() as folder:
        lightning.Trainer(
            max_steps=work.steps + 3,
            devices=1,
            precision=precision,
            limit_val_batches=0,
            logger=TensorBoardLogger(folder),
            callbacks=[SaveRun(folder, every=3600), Board(), bar, clock],
            enable_checkpointing=False,
            enable_model_summary=False,
        ).fit(built, FromDatasets(work.data(), batch_size=work.batch))
    if schedule and (taken := built.outcome["settings"]["schedule"]) != schedule:
        raise RuntimeError(f"TCRI was to be timed on {schedule}, and took {taken}.")
    return (clock.times[1] - clock.times[0]) / work.steps


def race(title: str, timers: dict[str, Timer], pairs: list[tuple[str, str]], rounds: int) -> None:
    """Print the median time of each contender, and the median ratio of each pair that ran."""
    times = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    medians = (f"{name} {1e3 * statistics.median(t[name] for t in times):.3g}" for name in timers)
    print(f"{title} (ms): {'; '.join(medians)}")
    for a, b in [pair for pair in pairs if set(pair) <= timers.keys()]:
        print(f"  {a} / {b}: {statistics.median(t[a] / t[b] for t in times):.2f}", flush=True)


def race_steps(title: str, work: Work, options: argparse.Namespace) -> None:
    """Every method on DomainBed's own network, but for those on our `mlp`, which is smaller."""
    base = peer(options.domainbed)
    trunk = partial(base[0].networks.Featurizer, work.shape, PEER_SETTINGS)

    def our(kind: type[Algorithm], precision: str = "32-true", **settings: Any) -> Timer:
        return lambda: ours(partial(kind, backbone=trunk(), **settings), work, precision)

    timers: dict[str, Timer] = {
        "bare loop": partial(bare, trunk, work),
        "our ERM": our(ERM),
        "our IRM": our(IRM),
    }
    timers |= {f"their {name}": partial(theirs, base, name, work, True) for name in ("ERM", "IRM")}
    timers["our 2024"] = our(TCRI, recipe="paper2024", share_trunk=True)
    if len(work.shape) == 1:
        # By default, TCRI trains branches on flat inputs only if some of them shift.
        for schedule, own in {"pooled": work, "split": work._replace(shifts=True)}.items():
            timers[f"our {schedule}"] = partial(
                ours, lambda: TCRI(backbone=trunk()), own, schedule=schedule
            )
            timers[f"our {schedule} on mlp"] = partial(
                ours, partial(TCRI, backbone="mlp"), own, schedule=schedule
            )
        timers["our staged"] = our(TCRI, stage_steps=2)
    else:
        timers["our 2024 in bf16"] = our(TCRI, "bf16-mixed", recipe="paper2024", share_trunk=True)
    if options.tcri:
        timers["their TCRI"] = partial(theirs, peer(options.tcri), "TCRI_HSIC", work, False)
    variants = [name for name in timers if name.startswith("our") and not name.endswith("RM")]
    pairs = [("their TCRI", name) for name in variants] + [(name, "our ERM") for name in variants]
    pairs += [("their ERM", "our ERM"), ("their IRM", "our IRM")]
    race(
        title, timers, [*pairs, ("our ERM", "bare loop"), ("our IRM", "bare loop")], options.rounds
    )


def hsic_step(formula: Callable[[Tensor, Tensor], Tensor], rows: int) -> Callable[[], object]:
    """One forward and backward pass."""
    x, y = (torch.randn(rows, 128, device=DEVICE, requires_grad=True) for _ in range(2))
    return lambda: formula(x, y).backward()


def hsic_memory(checkout: Path | None) -> float:
    """The memory that HSIC on 4,096 rows adds to a new process: the peer's, or ours."""
    formula = peer(checkout)[0].HSIC if checkout else functional.hsic
    hsic_step(formula, 64)()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    hsic_step(formula, 4096)()
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    return (torch.cuda.max_memory_allocated() if DEVICE == "cuda" else added) / 2**20


def race_hsic(options: argparse.Namespace) -> None:
    """Time at two sizes, and memory at the larger."""
    formulas = {"ours": functional.hsic, "theirs": peer(options.tcri)[0].HSIC}
    for rows in (1024, 4096):
        count = 20 if DEVICE == "cuda" else 5 if rows == 1024 else 1
        timers: dict[str, Timer] = {
            name: partial(per_call, hsic_step(formula, rows), count)
            for name, formula in formulas.items()
        }
        race(f"HSIC, {rows} rows", timers, [("theirs", "ours")], min(options.rounds, 2 + count))
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1
    ) as pool:
        own, other = pool.map(hsic_memory, [None, options.tcri])
    print(f"  memory: ours {own:.0f} MiB, theirs {other:.0f} MiB, ratio {own / other:.3f}")


def command(*words: str) -> Timer:
    """A whole process."""
    call = partial(subprocess.run, [sys.executable, *words], check=True, capture_output=True)
    return partial(per_call, call, 1, time.perf_counter)


def main() -> None:
    """Run the chosen races."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="+", choices=["hsic", "mlp", "cnn", "help"])
    parser.add_argument("--domainbed", type=Path, help="A checkout of facebookresearch/DomainBed.")
    parser.add_argument("--tcri", type=Path, help="A checkout of olawalesalaudeen/tcri.")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    quiet_lightning()
    print(
        torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} threads"
    )
    for name in options.races:
        needed = {"hsic": "tcri", "mlp": "domainbed", "cnn": "domainbed"}.get(name)
        if needed and not getattr(options, needed):
            parser.error(f"{name} needs --{needed}")
        if name == "hsic":
            race_hsic(options)
        elif name == "mlp":
            race_steps("MLP", Work((32,), 4, 256, 100), options)
        elif name == "cnn":
            race_steps("CNN", Work((2, 28, 28), 2, 64, 100 if DEVICE == "cuda" else 5), options)
        else:
            timers = {
                "help": command("-m", "tcri_lightning", "--help"),
                "torch": command("-c", "import torch"),
            }
            race("Start", timers, [("help", "torch")], options.rounds)


if __name__ == "__main__":
    main()
