"""`check`, and what `predict` refuses, leaves empty and flags."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, fit, method, read_json, table_options, trainer
from PIL import Image
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from tcri_lightning.datamodules import CausalChain, FromDatasets, ImageFolders, Table

import tcri_lightning
from tcri_lightning import ERM, TCRI, DGRegressor, UserError, check, load, predict
from tcri_lightning.shift.profile import fit_profile
from tcri_lightning.shift.troubles import find_troubles


def clinic(rows=400, seed=1, sites=("new",)):
    """Sex is evenly split, and only height tells its codes apart. The model needs no `pulse`."""
    rng = np.random.default_rng(seed)
    male = rng.integers(2, size=rows)
    frame = pd.DataFrame(
        {
            "site": np.resize(sites, rows),
            "chol": rng.lognormal(5.45, 0.2, rows).round(),
            "male": male,
            "height": (165 + 12 * male + rng.normal(0, 7, rows)).round(1),
            "fever": rng.normal(37.2, 0.6, rows).round(2),
            "pulse": rng.normal(75, 10, rows).round(1),
            "ward": rng.choice(["a", "b", "c"], rows, p=[0.6, 0.3, 0.1]),
        }
    )
    risk = (frame.chol - 235) / 20 + male + (frame.ward == "a") + frame.fever - 38.3
    return frame.assign(ill=(risk + rng.normal(0, 0.5, rows) > 0).astype(int))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check") / "run"
    frame = clinic(1200, 0, ("north", "south", "east"))
    tcri_lightning.fit(frame, "ill", "site", model="ERM", max_steps=30, run=folder)
    return folder


@pytest.fixture(scope="module")
def model(run):
    return load(run)


@pytest.fixture(scope="module")
def chain():
    data = CausalChain(rows=1500, test_count=3, test_rows=300, seed=0)
    return fit(TCRI(backbone="linear"), data, 100), data


def chain_rows(data, name):
    return pd.DataFrame(data.load()[name].x.numpy(), columns=data.columns)


FAULTS = {
    "mmol": ("chol", lambda f: f.chol / 38.67, "units"),
    "beyond reach": ("chol", lambda f: f.chol * 1000, "units"),
    "inches": ("height", lambda f: f.height / 2.54, "units"),
    "fahrenheit": ("fever", lambda f: 1.8 * f.fever + 32, "units"),
    "even codes": ("male", lambda f: 1 - f.male, "codes"),
    "uneven codes": ("ward", lambda f: f.ward.replace({"a": "c", "c": "a"}), "codes"),
    "from one": ("male", lambda f: f.male + 1, "unseen"),
    "new label": ("ward", lambda f: f.ward.replace({"b": "B2"}), "unseen"),
    "blank": ("chol", lambda f: np.nan, "empty"),
    "half blank": ("ward", lambda f: f.ward.mask(f.index % 2 == 0), "empty"),
    "zero for missing": ("chol", lambda f: f.chol.mask(f.index % 4 == 0, 0), "shifted"),
    "higher": ("chol", lambda f: f.chol + 60, "shifted"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_no_other_column_is(fault, model):
    name, change, kind = FAULTS[fault]
    found = check(model, clinic().assign(**{name: change}))
    assert {key: [f["kind"] for f in own] for key, own in found.columns.items()} == {name: [kind]}
    assert not found.ok and found.summary[0].startswith(name) and found.moves[name]["by"] > 0


def test_fresh_rows_of_any_number_pass(model):
    assert all(check(model, clinic(rows, rows)).ok for rows in (1, 2, 5, 20, 100, 5000))


def test_columns_are_ranked_by_what_mending_them_would_change(model):
    clean = clinic()
    faulty = clean.assign(pulse=clean.pulse + 30, chol=clean.chol / 38.67)
    found = check(model, faulty)
    assert list(found.columns) == ["chol", "pulse"]
    wrong = predict(model, faulty, allow_units=True).prediction
    right = predict(model, faulty.assign(chol=clean.chol)).prediction
    assert found.moves["chol"]["decisions"] == pytest.approx((wrong != right).mean(), abs=0.05)


def test_a_new_site_is_judged_by_the_spread_among_sites():
    generator = torch.Generator().manual_seed(0)
    site = torch.arange(5).repeat(400)
    cells = torch.randn(2000, 2, generator=generator) + (site[:, None] - 2) * torch.tensor([1, 0])
    new = torch.randn(400, 2, generator=generator) + 1.5
    assert list(find_troubles(fit_profile(cells, site, ["number"] * 2), new, {})) == [1]


def test_values_that_training_has_seen_pass_if_other_columns_moved_with_them():
    cells = (0.5 * torch.randn(2300, 20, generator=torch.Generator().manual_seed(0))).exp()
    cells, new = cells[:2000], cells[2000:]
    cells[0, 0] = 1e-4
    profile = fit_profile(cells, torch.arange(2000) % 4, ["number"] * 20)
    new[:, 0] /= 1000
    assert list(profile.conversions(new)) == [0]
    new[:, 1:4] += 3
    assert not profile.conversions(new)


def test_rows_of_a_few_patients_count_as_few():
    def visits(patients, seed, sites):
        frame = clinic(patients, seed, sites).assign(patient=[f"P{n}" for n in range(patients)])
        return frame.loc[frame.index.repeat(30)].reset_index(drop=True)

    data = Table(visits(200, 0, ("a", "b")), "ill", "site", group="patient")
    grouped = fit(method("ERM"), data, 1)
    for seed in range(3):
        new = visits(6, seed, ("c",))
        assert check(grouped, new).ok and check(grouped, new.drop(columns="patient")).ok


def test_the_command_reports_by_status_and_file_and_overwrites_nothing(run, tcri):
    clinic().to_csv("good.csv", index=False, sep=";", decimal=",")
    clinic().assign(chol=None).to_csv("bad.csv", index=False)
    words = ["check", "--run", run, "--output", "check.json", "--input"]
    assert "Nothing sets" in tcri(*words, "good.csv", "--data.decimal", ",")
    assert read_json("check.json")["columns"] == {}
    tcri(*words, "bad.csv", status=3)
    [finding] = read_json("check.json")["columns"]["chol"]
    assert finding["kind"] == "empty" and finding["share"] == 1
    before = (run / "results.json").read_bytes()
    for output in (run / "results.json", "good.csv"):
        tcri("check", "--run", run, "--input", "good.csv", "--output", output, status=2)
    assert (run / "results.json").read_bytes() == before


def test_a_run_of_the_first_release_says_what_it_lacks():
    with pytest.raises(UserError, match="no summary of its training sites"):
        check(ROOT / "tests/format1/split", ROOT / "tests/format1/chain.csv")


def test_predict_refuses_other_units_and_says_how_to_go_on(run, tcri, tmp_path):
    clinic().assign(chol=lambda f: f.chol / 38.67).to_csv("new.csv", index=False)
    words = ["predict", "--run", run, "--input", "new.csv", "--output", "out.csv"]
    message = tcri(*words, status=2)
    assert "'chol'" in message and "--allow_units" in message
    assert not (tmp_path / "out.csv").exists()
    for option in (["--allow_units"], ["--allow_units", "true"]):
        assert "other units" in tcri(*words, *option)
        assert pd.read_csv("out.csv").prediction.notna().all()


def test_too_few_rows_to_refuse_are_flagged(model):
    new = clinic(10).assign(chol=lambda f: f.chol / 38.67)
    with pytest.raises(UserError, match="'chol' looks like other units"):
        predict(model, new)
    assert predict(model, new.head(2)).far_inputs.tolist() == ["chol"] * 2
    assert "far_inputs" not in predict(model, clinic(2000))


def test_a_real_shift_is_predicted(model, chain):
    assert len(predict(model, clinic().assign(chol=lambda f: 1.6 * f.chol))) == 400
    rows = chain_rows(chain[1], "e=20")
    erm = fit(ERM(backbone="linear"), CausalChain(rows=500, test_count=0), 1)
    for size in (5, 20, 300):
        for start in range(0, 300, 3 * size):
            assert predict(erm, rows[start : start + size]).prediction.notna().all()
    found = predict(chain[0], rows)
    assert ((found.far_inputs == "cause1") >= (rows.cause1.abs() > 25)).all()
    assert ((found.far_inputs == "") >= (rows.cause1.abs() < 8)).all()
    with pytest.raises(UserError, match="'cause1'"):
        predict(erm, chain_rows(chain[1], "e=2.35") * [1000, 1])


def test_a_row_without_a_usable_input_gets_no_prediction(run, tcri):
    new = clinic(4).drop(columns=["site", "ill"]).astype(object).assign(id=list("wxyz"))
    new.iloc[1, :-1], new.iloc[2, :-1] = None, [-9999, None, None, None, None, "elsewhere"]
    new.to_csv("new.csv", index=False)
    said = tcri("predict", "--run", run, "--input=new.csv", "--output=out.csv", "--id=id")
    assert "Wrote 2 predictions" in said and "row 3" in said
    found = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert found.id.tolist() == list("wxyz") and (found.iloc[1:3, 1:] == "").all(axis=None)
    assert set(found.prediction[[0, 3]]) <= {"0", "1"}


def test_a_dropped_column_is_neither_refused_nor_a_usable_input(tcri):
    data = CausalChain(rows=1500, test_count=0, seed=0)
    parts = [chain_rows(data, e).assign(y=rows.y, site=e) for e, rows in data.load().items()]
    pd.concat(parts).to_csv("chain.csv", index=False)
    options = table_options("chain.csv", "y", "[]")
    tcri("fit", "--model=TCRI", *options, "--trainer.max_steps=10", "--run=run")
    model, new = load("run"), parts[0].assign(effect1=parts[0].effect1 * 1000)
    assert model.verdict.dropped == ["effect1"]
    new.loc[0, "cause1"] = None
    assert predict(model, new).prediction.isna().tolist() == [True] + [False] * 1499
    assert check(model, new).moves["effect1"]["by"] == pytest.approx(0, abs=1e-5)
    local = tcri_lightning.adapt(model, parts[0], labels=False)
    assert local.adaptation.used == ["relearning"]
    with pytest.raises(UserError, match="'effect1' looks like other units"):
        local.predict(new)


def test_stable_and_pooled_predictors_disagree_where_the_effect_has_changed(chain, model):
    own, far = (check(chain[0], chain_rows(chain[1], e)) for e in ("e=2.35", "e=20"))
    low, high = own.disagreement["training_sites"]["by"]
    assert own.ok and low < own.disagreement["by"] < 1.3 * high
    assert far.disagreement["by"] > 5 * high and far.findings[0]["kind"] == "disagreement"
    assert check(model, clinic()).disagreement is None


def test_a_pooled_network_is_compared_where_training_kept_one():
    def site(flip, rows=8000):
        y = torch.randint(2, [rows])
        shape, colour = (2.0 * (y ^ (torch.rand(rows) < p)) - 1 for p in (0.25, flip))
        return torch.stack([shape, 3 * colour], 1)[..., None] + 0.1 * torch.randn(rows, 2, 1), y

    data = FromDatasets({"a": site(0.05), "b": site(0.2)})
    model = fit(method("TCRI-staged", stage_steps=10, lr=0.01), data, 200)
    assert model.verdict.predictor == "general" and "pooled" in model.networks()
    for name, flip in (("same", 0.2), ("turned", 0.9)):
        np.save(name, site(flip, 500)[0].numpy())
    same, turned = check(model, "same.npy"), check(model, "turned.npy")
    assert same.ok and turned.disagreement["unusual"]
    assert turned.disagreement["decisions"] > same.disagreement["decisions"] + 0.2


def test_arrays_are_checked_by_place_or_by_their_features():
    for width, shift in ((3, [0, 4, 0]), (300, 4)):
        envs = {name: (torch.randn(200, width), torch.randn(200)) for name in "ab"}
        model, fresh = fit(method("ERM"), FromDatasets(envs), 1), torch.randn(100, width).numpy()
        np.save("fresh.npy", fresh)
        np.save("moved.npy", fresh + shift)
        moved = check(model, "moved.npy")
        assert check(model, "fresh.npy").ok and not moved.ok
        assert list(moved.columns) == (["1"] if width == 3 else [])
    assert set(predict(model, "moved.npy", trainer=trainer()).far_inputs) == {"input"}


@pytest.mark.parametrize("frozen", [False, True])
def test_images_are_checked_by_their_features(frozen, tiny_timm, tmp_path):
    rng = np.random.default_rng(0)

    def write(folder, count, band, noise=100):
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = rng.integers(noise, size=(16, 16, 3), dtype=np.uint8)
            pixels[..., band] += 20
            Image.fromarray(pixels).save(folder / f"{band}{number}.png")

    for band in (0, 2):
        for site in "ab":
            write(tmp_path / "photos" / site / f"band{band}", 50, band)
        write(tmp_path / "fresh", 20, band)
        write(tmp_path / "bright", 20, band, 235)
    options = {"frozen_backbone": tiny_timm[0], "frozen_weights": str(tiny_timm[1])}
    data = ImageFolders("photos", image_size=16, cache="cache", **options if frozen else {})
    model = fit(ERM(), data, 3)
    assert check(model, "fresh").ok and "far_inputs" not in predict(model, "fresh")
    assert check(model, "bright").findings[0]["kind"] == "features"
    shutil.copy("bright/00.png", "fresh/zz.png")
    assert predict(model, "fresh").far_inputs.tolist() == [""] * 40 + ["input"]


def test_a_run_holds_summaries_that_do_not_grow_with_the_rows():
    def size(value):
        if isinstance(value, dict):
            return sum(map(size, value.values()))
        return value.numel() if isinstance(value, torch.Tensor) else 1

    tables = [Table(clinic(rows, 0, ("a", "b")), "ill", "site") for rows in (200, 2000)]
    few, many = (size(fit(method("ERM"), data, 1).profile) for data in tables)
    assert few == many > 0


def test_cross_validation_gets_a_number_for_every_row():
    frame = clinic(300, 0, ("a", "b", "c"))
    x, y = frame[["chol", "height"]].copy(), frame.fever
    x.loc[frame.site == "c", "chol"] /= 38.67
    x.iloc[:3] = np.nan
    estimator = DGRegressor("ERM", "linear", max_steps=2)
    with pytest.warns(UserWarning, match="'chol' looks like other units"):
        scores = cross_val_score(estimator, x, y, groups=frame.site, cv=LeaveOneGroupOut())
    assert np.isfinite(scores).all()


def test_other_units_make_no_code_look_swapped():
    generator = torch.Generator().manual_seed(0)

    def tied(count):
        """Two numbers that rise with a code. Their difference tells it best."""
        code = (torch.rand(count, generator=generator) < 0.5).float()
        level = 100 + 10 * torch.randn(count, generator=generator) + 8 * code
        higher = level + 4 * code + 3 * torch.randn(count, generator=generator)
        return torch.stack([code, level, higher], 1)

    profile = fit_profile(tied(3000), torch.arange(3000) % 3, ["boolean", "number", "number"])
    found = find_troubles(profile, tied(1000) * torch.tensor([1, 1, 0.01]), {})
    assert {at: [trouble.kind for trouble in own] for at, own in found.items()} == {2: ["units"]}
