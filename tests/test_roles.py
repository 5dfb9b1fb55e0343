"""Which columns are inputs, which tie rows together, and which leak the target."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, method, patients, read_json, table_options
from test_tables import assert_same, read, saved, write

from tcri_lightning import predict
from tcri_lightning.errors import UserError

RNG = np.random.default_rng(0)
ROWS = np.arange(240)


def roles(frame, **options):
    return read(frame, **options).spec["inputs"]["roles"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", [f"P{row // 4}" for row in ROWS]),
        ("SubjectID", ROWS // 4),
        ("Patient No.", 7000 + 13 * (ROWS % 12)),
        ("participant", ROWS // 30 * 3 + ROWS % 3),
        ("kunde", [f"K{row % 60}" for row in ROWS]),
    ],
)
def test_a_repeating_identifier_is_the_group(name, values):
    frame = patients().assign(**{name: values})
    assert roles(frame)[name] == "group"
    assert read(frame).fingerprint() == read(frame, group=name).fingerprint()
    assert read(frame, features=["age"]).spec["inputs"]["group"] == name


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("age_at_entry", 18 + ROWS // 3, "number"),
        ("alter", 18 + ROWS // 3, "number"),
        ("day", 1 + ROWS // 3, "number"),
        ("year", 1780 + ROWS, "number"),
        ("platelets", RNG.integers(150_000, 450_000, 240), "number"),
        ("ward_id", RNG.choice(list("abcd"), 240), "category"),
        ("no", 1 + ROWS // 3, "identifier"),
        ("instant", 1 + ROWS, "identifier"),
        ("akte", 50_000 + RNG.permutation(240), "identifier"),
        ("record_number", RNG.integers(10**6, size=240), "identifier"),
        ("nhs", RNG.integers(10**9, 10**10, 240), "identifier"),
    ],
)
def test_measurements_are_kept_and_record_numbers_are_not(name, values, role):
    assert roles(patients().assign(**{name: values}))[name] == role


def test_a_count_within_sites_that_are_sorted_by_class_is_left_out():
    frame = patients().sort_values(["site", "ill"])
    assert roles(frame.assign(k=frame.groupby("site").cumcount()))["k"] == "identifier"


@pytest.mark.parametrize(
    ("target", "copy"),
    [
        ("dose", lambda f: 2 * f.dose),
        ("dose", lambda f: -np.log(f.dose)),
        ("dose", lambda f: (f.dose / 37).round()),
        ("dose", lambda f: f.dose.where(f.index != 3, 1000)),
        ("ill", lambda f: (f.ill == "yes").astype(int)),
        ("ill", lambda f: f.ill.map({"yes": "sick", "no": "well"}).where(f.index % 5 > 0)),
    ],
)
def test_a_copy_of_the_target_is_refused_until_it_is_named(target, copy):
    frame = patients().assign(twin=copy)
    with pytest.raises(UserError, match="leaks: it can be read off twin"):
        roles(frame, target=target)
    assert roles(frame, target=target, drop=["twin"])["twin"] == "left out"
    assert "twin" in read(frame, target=target, features=["twin"]).spec["columns"]


def test_a_strong_predictor_is_no_copy():
    frame = patients().assign(near=lambda f: f.dose + RNG.normal(0, 8, 240))
    assert roles(frame, target="dose")["near"] == "number"
    assert roles(frame.assign(ill=frame.age > 50))["age"] == "number"


def test_rows_on_both_sides_are_counted():
    frame = patients()
    assert "identical" not in " ".join(read(frame).describe())
    frame = pd.concat([frame, frame.query("site == 'north'").head(7).assign(site="west")])
    assert "7 of 87 held-out rows are identical" in " ".join(read(frame).describe())


def test_every_role_is_saved(tcri):
    wide = patients().join(pd.DataFrame(RNG.normal(size=(240, 40))).add_prefix("m")).assign(one=1)
    options = [*table_options(write(saved(wide))), "--data.drop=[m0]", "--trainer.max_steps=1"]
    assert "roles.json" in tcri("fit", "--model=ERM", *options, "--run=run")
    found = read_json("run/roles.json")["columns"]
    assert list(found) == list(wide.columns)
    wanted = {"site": "environment", "record": "identifier", "ill": "target", "seen": "date"}
    assert (
        found.items() >= (wanted | {"m0": "left out", "m39": "number", "one": "constant"}).items()
    )


def test_cells_on_a_records_first_row_fill_its_others():
    frame = patients().sort_values("site", ignore_index=True).assign(record=ROWS // 4)
    frame["age"] = frame.groupby("record").age.transform("first")
    sparse = frame.copy()
    sparse.loc[ROWS % 4 > 0, ["site", "age"]] = None
    with pytest.raises(UserError, match="name the records' column as the group"):
        read(sparse).describe()
    data = read(write(saved(sparse)), group="record")
    assert_same(data, read(frame, group="record"))
    model = fit(method("ERM"), data, 1)
    assert predict(model, sparse).equals(predict(model, frame))


def test_all_small_sites_are_listed_and_can_be_left_out():
    frame = pd.concat([patients(), patients(4, seed=1).assign(site=["cove", *["isle"] * 3])])
    frame["record"] = range(244)
    with pytest.raises(UserError, match=r"'cove' has 1 row.*'isle' has 3 row.*skip_small_envs"):
        read(frame).describe()
    assert read(frame, skip_small_envs=True).spec["train_envs"] == ["São Paulo", "north"]
