"""No single cell decides a model, codes count as missing, and new rows are accounted for."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import fit, method, patients, read_json, table_options
from test_tables import assert_same, read, saved, write

from tcri_lightning import ERM, TCRI, FromDatasets, Table, export, predict
from tcri_lightning.core.outliers import isolated, outside, usual_range
from tcri_lightning.errors import UserError


def trial(rows=1500, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "site": np.resize(["a", "b", "west"], rows),
            "dose": rng.normal(50, 10, rows).round(2),
            "age": rng.integers(20, 90, rows),
            "noise": rng.normal(size=rows).round(3),
        }
    )
    y = frame.dose / 10 + frame.age / 20 + rng.normal(0, 0.3, rows)
    return frame.assign(y=y.round(3))


def trained(source, steps=150, **options):
    data = Table(source, "y", "site", test_envs=["west"], **options)
    return fit(ERM(backbone_args={"width": 16}, lr=0.02), data, steps)


def r2(model):
    return model.scores["test"]["r2"]["worst"]


@pytest.fixture(scope="module")
def clean():
    torch.manual_seed(0)
    return trained(trial(), seed=0)


SLIPS = [
    *(lambda v, by=by: v * by for by in (100, 1000, -1000, 1e30)),
    *(lambda v, to=to: to for to in (99999, -999, 54321, "", ".", "n/a", "high", "inf", "#REF!")),
    lambda v: f'"{v}',
    lambda v: f"{v},{v}",
    lambda v: f"{v}x",
]


@pytest.mark.parametrize("seed", range(32))
def test_one_corrupt_cell_is_named_or_changes_little(seed, clean):
    rng, lines = np.random.default_rng(seed), saved(trial()).splitlines()
    row, column = rng.integers(1, len(lines)), rng.integers(1, 5)
    cells = lines[row].split(",")
    cells[column] = str(SLIPS[seed % len(SLIPS)](float(cells[column])))
    lines[row] = ",".join(cells)
    try:
        found = r2(trained(write("\n".join(lines))))
    except UserError as error:
        assert f"row {row + 1}" in str(error) or f"line {row + 1}" in str(error)
    else:
        assert r2(clean) > 0.9 and found == pytest.approx(r2(clean), rel=0.02)


def chain(rows=2000, wide=1):
    rng, parts = np.random.default_rng(0), []
    for site, spread, noise in (("a", 1, 0.2), ("b", 1, 1.5), ("west", wide, 5)):
        cause = rng.normal(0, spread, rows)
        y = cause + rng.normal(0, 0.5, rows)
        effect = y + rng.normal(0, noise, rows)
        parts.append(pd.DataFrame({"site": site, "cause": cause, "effect": effect, "y": y}))
    return pd.concat(parts, ignore_index=True)


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(("column", "value"), [("y", 99), ("y", 7), ("cause", 7), ("effect", 1e4)])
def test_one_cell_does_not_turn_the_verdict(split, column, value):
    frame = chain()
    row = int(read(frame, target="y").rows(split)["a"].positions[0])
    frame.loc[row, column] = value
    model = fit(TCRI(backbone="linear"), read(frame, target="y"), 150)
    verdict = model.outcome["verdict"]
    assert verdict["predictor"] == "general" and verdict["separated"] and verdict["invariant"]
    assert model.scores["test"]["mse"]["worst"] < 0.28


def test_a_stray_in_arrays_does_not_decide_the_scale():
    envs = {
        site: (rows[["cause", "effect"]].to_numpy(copy=True), rows.y.to_numpy(copy=True))
        for site, rows in chain().groupby("site")
    }
    envs["a"][0][3, 0], envs["b"][1][5] = 99999, -5000
    data = FromDatasets(envs, test_envs=["west"])
    assert fit(TCRI(backbone="linear"), data, 150).scores["test"]["mse"]["worst"] < 0.28
    assert "-5000 (b, index 5)" in " ".join(data.notes) and envs["a"][0][3, 0] == 99999


@pytest.mark.parametrize("wide", [2, 8])
def test_a_wider_site_is_extrapolated_to(wide):
    frame = chain(wide=wide)
    data = read(frame, target="y")
    model = fit(TCRI(), data, 300)
    assert model.scores["test"]["mse"]["worst"] < 0.35 and "far" not in " ".join(data.notes)
    found = predict(model, frame)
    flagged = found.far_inputs != ""
    assert flagged.any() and set(frame.site[flagged]) == set(data.env_names("test"))
    assert ((found.prediction - frame.y)[flagged] ** 2).mean() < 1
    assert "count as missing" not in " ".join(found.attrs["notes"])


@pytest.mark.parametrize("rows", [30, 300, 3000])
@pytest.mark.parametrize("kind", ["normal", "exponential", "lognormal", "poisson", "student"])
def test_honest_tails_have_hardly_any_strays(kind, rows):
    rng = np.random.default_rng(0)
    draw = {"student": lambda size: rng.standard_t(4, size)}.get(kind) or getattr(rng, kind)
    samples = [torch.tensor(draw(size=rows)) for _ in range(100)]
    assert sum(bool(outside(v, usual_range(v)).any()) for v in samples) <= 8


@pytest.mark.parametrize("link", [np.log, lambda income: income / 1e5])
def test_incomes_train_well(link):
    rng = np.random.default_rng(0)
    frame = trial(3000).assign(income=rng.lognormal(10.5, 1.6, 3000).round())
    signal = link(frame.income)
    assert r2(trained(frame.assign(y=signal + rng.normal(0, 0.2, 3000)), 400)) > 0.95


@pytest.mark.parametrize("code", [-999, -9999, 99999, 9999.9, -99, 32767, -20000])
def test_a_code_gives_the_rows_of_empty_cells(code):
    data = read(write(saved(patients().fillna({"dose": code}))))
    assert_same(data)
    assert f"22 cell(s) of dose count as missing: {code}." in data.notes


def test_a_code_that_only_a_new_site_uses():
    frame = patients()
    coded = frame.fillna({"dose": -999}).where(frame.site == "west", frame)
    assert_same(read(coded))
    model = fit(method("ERM"), read(frame), 1)
    assert predict(model, coded.tail(4)).equals(predict(model, frame.tail(4)))


def test_a_usual_code_among_its_neighbours_is_a_number():
    frame = patients().assign(age=lambda f: f.age + 10, dose=lambda f: f.dose.round())
    frame.loc[:30, ["age", "dose"]] = 99, 999
    assert "missing" not in " ".join(read(frame).describe())


def test_the_list_of_missing_values_can_be_replaced(tcri):
    frame = patients().fillna({"dose": -999}).replace({"ill": {"no": "NA"}, "age": {20: 1}})
    options = [*table_options(write(saved(frame))), "--data.missing", '[1, "ç"]']
    tcri("fit", "--model=ERM", *options, "--trainer.max_steps=1", "--run=run")
    tcri("predict", "--run=run", "--input=file.csv", "--output=out.csv")
    assert list(pd.read_csv("out.csv").columns) == ["prediction", "p_NA", "p_yes"]
    found = {c["name"]: c for c in read("file.csv", missing=[1, "ç"]).spec["inputs"]["columns"]}
    assert found["dose"]["mean"] == pytest.approx(frame.dose.mean(), rel=0.1) and (
        found["ward"]["levels"] == ["a", "b b"]
    )
    assert found["age"]["mean"] > 50 and "codes" not in found["dose"]


@pytest.mark.parametrize("mark", [-999, 99, "-", "."])
def test_a_coded_class_is_no_class(mark):
    frame = patients().assign(ill=lambda f: (f.ill == "yes").astype(int).astype(object))
    frame.loc[::9, "ill"] = mark
    data = read(write(saved(frame)))
    assert data.spec["classes"] == [0, 1]
    assert f"Dropped 27 row(s) with no ill, which is written as {mark}." in data.notes


def test_one_odd_cell_does_not_turn_classes_into_a_quantity():
    frame = patients().assign(ill=lambda f: (f.ill == "yes").astype(float))
    frame.loc[3, "ill"] = 0.5
    with pytest.raises(UserError, match=r"row 4, column 'ill': '0\.5' is the only cell"):
        read(frame).describe()


def test_a_dash_beside_a_plus_is_a_label():
    signs = patients().ill.map({"yes": "+", "no": "-"})
    spec = read(patients().assign(ill=signs, ward=signs[::-1].to_numpy())).spec
    assert spec["classes"] == spec["inputs"]["columns"][2]["levels"] == ["+", "-"]


@pytest.mark.parametrize("unit", ["${:,.2f}", "{}%", "{} kg"])
def test_a_target_with_a_unit_is_a_quantity(unit):
    frame = trial(300).assign(y=lambda f: (f.y * 1000).round(2))
    assert_same(*(read(f, target="y") for f in (frame.assign(y=frame.y.map(unit.format)), frame)))


def test_another_unit_in_new_rows_is_refused():
    frame = patients().assign(age=lambda f: f.age.astype(str) + "%")
    model = fit(method("ERM"), read(frame), 1)
    for ages, message in ((["5 kg", "6 kg"], "another unit"), ([0.3, 0.4], "fraction")):
        with pytest.raises(UserError, match=message):
            predict(model, frame.head(2).assign(age=ages))


@pytest.mark.parametrize("rows", [1, 200])
def test_a_far_value_is_flagged_and_bounded_in_predict_and_export(rows, clean):
    frame = trial(rows, seed=1)
    frame.loc[0, "dose"] *= 400
    found = predict(clean, frame)
    assert found.far_inputs.tolist() == ["dose", *[""] * (rows - 1)]
    assert abs(found.prediction[0] - frame.y[0]) < 3
    export(clean, "model.onnx")
    inputs = frame[["dose", "age", "noise"]].to_numpy(np.float32)
    [exported] = onnxruntime.InferenceSession("model.onnx").run(None, {"inputs": inputs})
    assert exported == pytest.approx(found.prediction.to_numpy(), rel=1e-4)


def test_far_values_can_be_kept():
    frame = trial(300)
    frame.loc[:2, ["dose", "y"]] = 54321
    data = read(frame, target="y", keep_far=True)
    assert data.spec["target_scale"] > 1000 and "far" not in " ".join(data.notes)


def test_test_reports_what_fit_reports(tcri, csv):
    tcri("fit", "--model=ERM", *table_options(csv), "--trainer.max_steps=50", "--run=run")
    tcri("test", "--run=run")
    new = patients().query("site == 'west'").assign(site="east")
    words = ["test", "--run=run", "--data.path=file.csv", "--data.test_envs=[east]"]
    write(saved(new.assign(ill=new.ill.str.title())))
    tcri(*words)
    results = read_json("run/results.json")
    [other] = results["other_tests"].values()
    assert other["accuracy"]["mean"] == results["test"]["accuracy"]["mean"]
    new.iloc[:2, -1], new.iloc[2, -1], new.iloc[3, 4] = None, "maybe", "z"
    write(saved(new))
    said = tcri(*words)
    assert "Dropped 2 row(s)" in said and "errors: maybe" in said and "missing: z" in said
    write(saved(new.assign(ward=new.ward.str[0] + "-wing")))
    assert "'b-wing'" in tcri(*words, status=2)
    assert "b-wing" in tcri(*words, "--data.allow_unseen=true")
    words = ["predict", "--run=run", "--input=file.csv", "--output=out.csv"]
    assert "training saw 'a', 'b b', 'ç'" in tcri(*words, status=2)
    tcri(*words, "--data.allow_unseen=true")


def test_categories_that_belong_to_one_site_are_no_objection():
    frame = patients().assign(ward=lambda f: f.site + f.ward)
    assert fit(method("ERM"), read(frame), 1).scores["test"]["accuracy"]["worst"] is not None


@pytest.mark.parametrize("count", range(100, 112))
def test_a_new_site_of_mostly_equal_values_is_screened(count):
    values = torch.cat([torch.zeros(2000), torch.linspace(1, 2, count - 1), torch.tensor([1e6])])
    assert isolated(values, (-1, 1)).nonzero().flatten().tolist() == [len(values) - 1]
