"""What a step holds, and which rows train and validate."""

from collections import Counter

import pytest
import torch
from helpers import fit, method, patients

from tcri_lightning import FromDatasets, Table
from tcri_lightning.core.spec import Serving


def many(count, **options):
    envs = {f"s{at}": (torch.randn(10, 2), torch.randn(10)) for at in range(count)}
    return FromDatasets(envs, **options)


@pytest.mark.parametrize("count", [1, 2, 3, 5, 11, 16, 17, 1000])
def test_a_step_holds_about_as_many_rows_however_many_sites_there_are(count):
    step = next(iter(many(count).train_dataloader()))
    assert len(step) == min(count, 16)
    assert 360 < sum(len(y) for _, y in step.values()) < 725


def test_many_sites_take_turns_equally_and_in_changing_company():
    steps = [
        tuple(step) for step in map(many(48).train_dataloader().dataset.__getitem__, range(30))
    ]
    assert set(Counter(name for step in steps for name in step).values()) == {10}
    assert len(set(steps)) == 30


def test_the_users_batch_size_is_drawn_from_every_site():
    step = next(iter(many(40, batch_size=8).train_dataloader()))
    assert [len(y) for _, y in step.values()] == [8] * 40


def test_group_dro_finds_the_worst_of_sites_that_take_turns():
    noise = {f"s{at}": 3.0 if at == 31 else 0.3 for at in range(40)}
    x = torch.randn(40, 50, 1)
    envs = {
        k: (own, own[:, 0] + v * torch.randn(50))
        for (k, v), own in zip(noise.items(), x, strict=True)
    }
    assert fit(method("GroupDRO"), FromDatasets(envs), 60).log_weights.argmax() == 31


@pytest.mark.parametrize("group", [None, "family"])
def test_folds_cover_the_rows_and_keep_groups_and_class_shares(group):
    frame = patients(600).assign(family=lambda rows: rows.index // 4)
    data = Table(frame if group else frame.drop(columns="family"), "ill", "site", group=group)
    data.serve(Serving(folds=5))
    envs = data.served("train").values()
    places, folds, y = (
        torch.cat([getattr(r, k) for r in envs]) for k in ("positions", "folds", "y")
    )
    assert sorted(places.tolist()) == list(range(600))
    assert folds.bincount().tolist() == pytest.approx([120] * 5, abs=12)
    split = torch.cat([rows.positions for rows in data.rows("val").values()])
    assert set(places[folds == 0].tolist()) == set(split.tolist())
    if group:
        assert len(set(zip((places // 4).tolist(), folds.tolist(), strict=True))) == 150
    else:
        assert folds.bincount(y).max() - folds.bincount(y).min() <= 3


def test_a_large_table_and_the_users_own_validation_rows_are_not_cross_fitted():
    own = many(2, val_envs={"s0": (torch.randn(9, 2), torch.randn(9))})
    for data in (Table(patients(5001), "ill", "site"), own):
        data.serve(Serving(folds=5))
        assert data.folds == 0 and data.served("val") is data.rows("val")
