"""Which division the search picks, judged without training a network."""

import sys

import pytest
import torch
from helpers import ROOT

from tcri_lightning import LinearUnitTest, audit
from tcri_lightning.core.tasks import task_like
from tcri_lightning.shift.search import find_shift
from tcri_lightning.shift.subsets import Evidence

sys.path.append(str(ROOT))
from benchmarks import chains, graphs


def options(frame):
    held = [name for name in frame.env.unique() if name.startswith("test")]
    return {"features": [c for c in frame if c not in ("y", "env", "causal")], "test_envs": held}


def mixture(sites, curved):
    """The directions that are kept of some sites' inputs and targets, in the inputs' own units."""
    x, y = (torch.cat(each) for each in zip(*sites, strict=True))
    env = torch.arange(len(x)) // len(sites[0][0])
    task = task_like(x[:, : 1 if y.is_floating_point() else 2], y)
    general = find_shift(
        Evidence((x - x.mean(0)) / x.std(0), y, env, None, task, []), curved
    ).general
    assert general is not None
    return general / x.std(0)[:, None]


@pytest.mark.parametrize("seed", [101, 104, 105, 106, 108, 111, 113, 114, 118])
def test_sensors_are_dropped_as_columns(seed):
    frame, _, unsafe = graphs.draw("sensors", seed)
    assert set(audit(frame, "y", "env", **options(frame)).unstable) == set(unsafe)


@pytest.mark.parametrize(("family", "seed"), [("slope", 106), ("mean", 113), ("heavy_tails", 109)])
def test_effects_whose_shifts_nearly_cancel_are_all_dropped(family, seed):
    frame, _, unsafe = graphs.draw(family, seed)
    assert set(audit(frame, "y", "env", **options(frame)).unstable) == set(unsafe)


@pytest.mark.parametrize("seed", [106, 111, 112, 118, 134])
def test_a_weak_cause_that_cancels_an_offset_is_kept(seed):
    frame = chains.uneven_classes(seed)
    assert audit(frame, "y", "env", **options(frame)).advice == "erm"


def site(frame, name):
    rows = frame[frame.env == name]
    return torch.tensor(rows.filter(like="x").to_numpy()), torch.tensor(rows.y.to_numpy())


@pytest.mark.parametrize("seed", [105, 107, 109])
def test_a_column_that_holds_some_of_an_effect_is_no_cause(seed):
    frame = chains.nonlinear(seed)
    general = mixture([site(frame, f"train{at}") for at in range(2)], curved=True)
    # The effect's noise is far larger in testing, and the cause is the same.
    train, test = (site(frame, name)[0] @ general for name in ("train0", "test2"))
    assert test.var() < 1.05 * train.var()


@pytest.mark.parametrize("seed", [105, 109, 111, 115, 119])
def test_a_rotated_effect_of_a_class_is_left_out_and_both_causes_kept(seed):
    frame = chains.flipping_classes(seed)
    sites = [site(frame, f"train{at}") for at in range(2)]
    general = mixture([(x, (y > 0).long()) for x, y in sites], curved=True)
    # Of each class's mean, the causes' part stays in testing and the effect's reverses.
    same, flipped = (y @ x @ general for x, y in (site(frame, f"test{at}") for at in (0, 2)))
    assert general.shape[1] == 2 and (same - flipped).norm() < 0.35 * same.norm()


@pytest.mark.parametrize("seed", [100, 105, 114])
def test_the_first_linear_unit_test_scrambled(seed):
    sites = LinearUnitTest(1, scrambled=True, seed=seed).load()
    general = mixture([(sites[f"E{at}"].x, sites[f"E{at}"].y) for at in range(3)], curved=False)
    (x, y), (test_x, test_y) = (
        (sites[name].x.double() @ general, sites[name].y.double()[:, None])
        for name in ("E2", "E2 shuffled")
    )
    errors = test_y - test_x @ torch.linalg.lstsq(x, y).solution
    # Five hidden values, each with a noise of 2, make up the target.
    assert errors.square().mean() < 1.05 * 5 * 2**2
