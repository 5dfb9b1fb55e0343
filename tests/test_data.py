"""Batches, splits and the simulated sources."""

from multiprocessing.process import BaseProcess

import pytest
import torch
from helpers import fit, method, same_weights, sites, trainer
from tcri_lightning.datamodules import CausalChain, ColoredMNIST, FromDatasets, LinearUnitTest
from torch.utils.data import Dataset

from tcri_lightning import ERM
from tcri_lightning.data.loading import Pages, Steps
from tcri_lightning.errors import UserError


def everything(rows):
    return rows.inputs(torch.arange(len(rows)))


def test_every_step_has_a_full_batch_of_each_training_environment():
    data = sites(sizes=(1000, 6), batch_size=64)
    steps = list(data.train_dataloader())
    assert len(steps) == 13
    for step in steps:
        assert {name: len(batch.x) for name, batch in step.items()} == {"site.0": 64, "site.1": 64}


def test_rows_are_used_equally_often_and_ranks_share_each_batch():
    envs = sites(sizes=(125, 50)).rows("train")
    whole = Steps(envs, 20, seed=1)
    seen = torch.cat([whole[step]["site.0"].y for step in range(50)])
    assert seen.unique(return_counts=True)[1].tolist() == [10] * 100
    halves = [Steps(envs, 20, 1, rank, 2)[17]["site.1"].x for rank in (0, 1)]
    assert torch.equal(torch.cat(halves), whole[17]["site.1"].x)


def test_pages_hold_each_row_once_over_all_ranks():
    envs = sites().rows("val")
    ranks = [Pages(envs, 50, rank, 3) for rank in range(3)]
    env = torch.cat([pages[at].env for pages in ranks for at in range(len(pages))])
    assert env[env >= 0].bincount().tolist() == [len(rows) for rows in envs.values()]


def test_the_split_is_disjoint_stratified_and_seeded():
    y = torch.tensor([0] * 180 + [1] * 20)
    envs = {"a": (torch.arange(200.0), y)}
    data = FromDatasets(envs, seed=1)
    train, val = (set(everything(data.rows(s)["a"])[:, 0].tolist()) for s in ("train", "val"))
    assert len(train | val) == 200 and not train & val
    assert data.rows("val")["a"].y.bincount().tolist() == [36, 4]
    assert FromDatasets(envs, seed=1).spec == data.spec != FromDatasets(envs, seed=2).spec


@pytest.mark.parametrize("key", ["ERM", "TCRI"])
@pytest.mark.parametrize("classes", [0, 3])
def test_test_environments_never_reach_fit(key, classes):
    changed = sites(classes)
    x, y = changed.envs["site.3"]
    changed.envs["site.3"] = 1000 * x, y + 7
    a, b = fit(method(key), sites(classes)), fit(method(key), changed)
    assert same_weights(a, b) and a.outcome == b.outcome and a.spec == b.spec
    assert a.scores["test"] != b.scores["test"]


class Noisy(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, row):
        return torch.tensor([row % 2, 1.0]) + 0.1 * torch.randn(2), row % 2


def test_a_random_dataset_gives_the_same_batches_with_any_workers():
    def batches(workers):
        data = FromDatasets({"a": Noisy()}, num_workers=workers, batch_size=8)
        return torch.stack([step["a"].x for step in data.train_dataloader()])

    assert torch.equal(batches(0), batches(2))
    model = fit(ERM(), FromDatasets({"a": Noisy(), "b": Noisy()}, test_envs=["b"]), 50)
    assert model.scores["test"]["accuracy"]["worst"] == 1


@pytest.mark.parametrize(
    ("envs", "message"),
    [
        ({"a": (torch.ones(0, 2), torch.ones(0))}, "'a' is empty"),
        ({"a": (torch.ones(9, 2), torch.ones(8))}, "9 inputs and 8 targets"),
        ({"a": (torch.full((9, 2), torch.nan), torch.rand(9))}, "NaN"),
        ({"a": (torch.rand(9, 2), torch.ones(9).long())}, "nothing to learn"),
        ({"a": (torch.rand(2, 2), torch.rand(2))}, "needs 4"),
    ],
)
def test_bad_environments_are_refused(envs, message):
    with pytest.raises(UserError, match=message):
        FromDatasets(envs).describe()


def test_a_model_is_not_tested_where_it_trained():
    model, data = fit(method("ERM"), sites()), sites(test_envs=["site.0"])
    data.use_spec(model.spec, {})
    with pytest.raises(UserError, match=r"trained on site\.0"):
        data.rows("test")


@pytest.mark.parametrize("noise", ["table", "literal"])
def test_the_chain_matches_its_population_error(noise):
    data = CausalChain(noise=noise, test_rows=50_000, test_count=2, test_e=(3, 5))
    rows, (a, b) = data.rows("test")["e=5"], (0.7, 0.4)
    cause, target, effect = (25, 1, 25) if noise == "table" else (1, 5, 5)
    expected = (1 - a - b) ** 2 * cause + (1 - b) ** 2 * target + b**2 * effect
    error = (everything(rows) @ torch.tensor([a, b]) - rows.y).square().mean()
    assert error.item() == pytest.approx(expected, rel=0.03)


def test_a_rotated_chain_keeps_its_causal_predictor():
    data = CausalChain(causes=3, effects=2, rotate=True)
    assert len(data.rows("test")) == 100
    rows = data.rows("test")["e=20"]
    error = (everything(rows) @ data.causal_weights() - rows.y).square().mean()
    assert error.item() == pytest.approx(1, rel=0.15)


def test_colours_flip_as_often_as_named(shared):
    data = ColoredMNIST(str(shared))
    envs = data.rows("train") | data.rows("test")
    for name, rows in envs.items():
        red = everything(rows)[:, 0].flatten(1).sum(1) > 0
        assert (red != rows.y).float().mean() == pytest.approx(float(name[-3:]), abs=0.015)


@pytest.mark.parametrize("example", [1, 2, 3])
def test_unit_tests_cut_the_spurious_link_in_testing(example):
    data = LinearUnitTest(example)

    def link(rows):
        joint = torch.cat([rows.y[:, None].float(), everything(rows)[:, 5:]], 1)
        return torch.corrcoef(joint.T)[0, 1:].abs().max()

    assert link(data.rows("train")["E2"]) > 0.2 and link(data.rows("test")["E2 shuffled"]) < 0.04


@pytest.mark.parametrize("options", [{"num_sanity_val_steps": 1}, {"check_val_every_n_epoch": 2}])
def test_workers_start_once_however_often_a_run_validates(options, monkeypatch):
    started, start = [], BaseProcess.start
    monkeypatch.setattr(BaseProcess, "start", lambda own: started.append(own) or start(own))
    trainer(15, val_check_interval=3, **options).fit(method("ERM"), sites(num_workers=1))
    assert len(started) == 2
