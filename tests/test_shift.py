"""The search for what shifts, the tests behind "within noise", the verdict and the audit."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, fit, patients, read_json, table_options
from test_tables import saved, write

from tcri_lightning import TCRI, FromDatasets, ImageFolders, Table, UserError, audit
from tcri_lightning.experiments import uncertainty

sys.path.append(str(ROOT))
from benchmarks import false_alarms, graphs


def held_out(frame):
    return [name for name in frame.env.unique() if name.startswith("test")]


@pytest.mark.parametrize("family", graphs.FAMILIES)
def test_the_effects_of_a_random_graph_are_found(family):
    frame, _, unsafe = graphs.draw(family, 100)
    found = audit(frame, "y", "env", test_envs=held_out(frame), seed=100)
    assert set(found.unstable) == set(unsafe)
    assert found.advice == "tcri" and all(found.columns[name].relation for name in unsafe)


@pytest.mark.parametrize("family", ["offsets_noise", "separable_offsets", "five_classes"])
def test_causes_alone_are_kept_whatever_the_sites_offsets(family):
    for seed in range(5):
        frame, safe, _ = graphs.draw(family, seed)
        assert not audit(frame, "y", "env", features=safe, test_envs=held_out(frame)).unstable


def test_tcri_trains_without_the_effects_of_a_wide_table():
    frame, _, unsafe = graphs.draw("wide", 100)
    model = fit(TCRI(backbone="linear"), Table(frame, "y", "env", test_envs=held_out(frame)), 200)
    assert model.scores["test"]["mse"]["worst"] < 1.3
    assert set(unsafe) <= set(model.verdict.dropped) and model.verdict.cost > 0.5
    assert unsafe[0] in " ".join(model.verdict.summary)


def test_two_thousand_columns_and_thirty_classes():
    def site(slope):
        y = torch.arange(1500) % 30
        x = torch.randn(1500, 2000)
        x[:, 0] += y / 5
        x[:, 1] = 0.5 * x[:, 1] + slope * (y % 7)
        return x, y

    assert audit(FromDatasets({"a": site(1.0), "b": site(0.3), "c": site(2.0)})).unstable == ["1"]


def test_a_smaller_guard_keeps_more():
    frame = graphs.draw("slope", 100).frame
    assert not audit(frame, "y", "env", test_envs=held_out(frame), guard=0.1).unstable


@pytest.mark.parametrize("setting", false_alarms.SETTINGS)
def test_no_false_alarms(setting):
    assert not np.any([false_alarms.alarms(setting, seed) for seed in range(15)])


def test_patients_rows_raise_false_alarms_unless_they_are_a_group():
    def differs(seed, **options):
        rng, patient = np.random.default_rng(seed), np.arange(3000) // 30
        x, noise = rng.normal(size=(2, 100))[:, patient] + 0.3 * rng.normal(size=(2, 3000))
        frame = pd.DataFrame({"x": x, "y": x + noise, "env": patient % 4, "who": patient})
        return audit(frame, "y", "env", features=["x"], **options).search["differ"]

    assert sum(differs(seed) for seed in range(6)) >= 5
    assert not any(differs(seed, group="who") for seed in range(6))


def test_beyond_noise_keeps_its_rate_with_three_seeds_and_clusters():
    rng, groups = np.random.default_rng(0), np.arange(200) // 10

    def fires():
        rows = rng.normal(size=20)[groups] * rng.choice([0.01, 1])
        runs = [{"a": uncertainty.by_group(rows + rng.normal(0, 0.2), groups)} for _ in range(3)]
        return uncertainty.beyond_noise(uncertainty.mean(runs), comparisons=4, seeds=3)

    assert np.mean([fires() for _ in range(2000)]) < 0.012


@pytest.mark.parametrize("case", ["chance", "few rows", "one positive"])
def test_a_lack_of_evidence_is_no_all_clear_and_no_alarm(case):
    def site(rows):
        x, y = torch.randn(rows, 2), torch.arange(rows) % 2
        if case == "one positive":
            y = (torch.arange(rows) < 5).long()
        return x + y[:, None] * (case != "chance"), y

    rows = {"chance": 4000, "few rows": 60, "one positive": 150}[case]
    verdict = fit(
        TCRI(backbone="linear"), FromDatasets({n: site(rows) for n in "abc"}), 100
    ).verdict
    assert verdict.invariant is None and not verdict.environments_differ
    assert verdict.smallest_shift > 0 and "unknown" in verdict.summary[-1]


@pytest.mark.parametrize("name", ["spur", "nonlin"])
def test_the_light_tunnel(name, shared):
    path = shared / "sites" / f"chamber_{name}.csv"
    found = audit(path, "Y", "env", test_envs=[f"test{at}" for at in range(5)])
    assert "ir_3" in found.unstable and {"red", "green", "blue"} <= set(found.stable)
    assert ("vis_3" in found.unstable) == (name == "spur")


def test_the_audit_tells_the_kinds_of_shift_apart(tcri):
    frame = patients(6000).rename(columns={"age": "<b>age"}).replace({"site": {"north": "<n>&"}})
    north = frame.site == "<n>&"
    frame.loc[north, "dose"] += 300
    frame["smoker"] = frame.smoker.mask(north & (frame.index % 2 == 0))
    frame["test"] = np.where(north, 2, 0.5) * (frame.ill == "yes") + torch.randn(6000).numpy()
    frame.loc[frame.site == "west", "seen"] = pd.NaT
    said = tcri("audit", *table_options(write(saved(frame))), "--run=audit")
    found, page = read_json("audit/audit.json"), Path("audit/report.html").read_text("utf-8")
    kinds = ("distribution", "missingness", "relation")
    shifts = {name: [k for k in kinds if column[k]] for name, column in found["columns"].items()}
    assert {name: own for name, own in shifts.items() if own} == {
        "dose": ["distribution"],
        "smoker": ["missingness"],
        "test": ["distribution", "relation"],
    }
    assert (
        found["unstable"] == ["test"] and "TCRI should help" in said and len(found["stable"]) == 5
    )
    assert found["sites"]["<n>&"]["rows"] == 2000 and list(found["sites"]) == ["<n>&", "São Paulo"]
    rate = (frame.ill[north] == "yes").mean()
    assert found["sites"]["<n>&"]["base_rate"]["yes"] == pytest.approx(rate)
    assert (
        "<b>" not in page and "<n>" not in page and page.count("<img") == 6 and "http" not in page
    )


@pytest.mark.parametrize(
    ("rows", "held", "advice"),
    [(6000, ["west"], "erm"), (90, ["west"], "unknown"), (6000, ["west", "north"], "unknown")],
)
def test_the_advice_where_nothing_shifts(rows, held, advice):
    assert audit(patients(rows), "ill", "site", test_envs=held).advice == advice


def test_an_audit_replaces_only_an_audit(tcri, csv):
    words = ["audit", *table_options(csv), "--run=audit"]
    tcri(*words)
    tcri(*words)
    Path("audit/audit.json").unlink()
    assert "not an audit's" in tcri(*words, status=2)


def test_an_audit_gives_no_advice_on_the_features_of_images(photos, tiny_timm):
    name, weights = tiny_timm
    data = ImageFolders(photos, frozen_backbone=name, frozen_weights=weights, cache="cache")
    with pytest.raises(UserError, match="For images, fit TCRI"):
        audit(data)
