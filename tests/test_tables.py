"""Tables as people save them."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, method, patients

from tcri_lightning import Table, predict
from tcri_lightning.data.tables import cells, loaded
from tcri_lightning.data.tables import lines as checked_lines
from tcri_lightning.data.tables.reading import read_sheet
from tcri_lightning.data.tables.sheet import Format
from tcri_lightning.errors import UserError


def read(path, **options):
    return Table(path, **{"target": "ill", "env": "site", "test_envs": ["west"]} | options)


def saved(frame=None, **options):
    return (patients() if frame is None else frame).to_csv(index=False, **options)


def write(text, name="file.csv"):
    with open(name, "wb") as stream:  # noqa: PTH123
        stream.write(text if isinstance(text, bytes) else text.encode())
    return name


def lines(change):
    return "".join(f"{change(line)}\n" for line in saved().splitlines())


def with_cell(column, value, row=3):
    frame = patients().astype({column: object})
    frame.loc[row, column] = value
    return saved(frame)


def with_unit(form):
    return saved(patients().assign(age=lambda f: f.age.map(form.format)))


def grouped(marks):
    frame = patients()
    dose = frame.dose.map(lambda v: f"{v:,.2f}".translate(str.maketrans(",.", marks)), "ignore")
    return frame.assign(dose=dose)


HEADER, BODY = saved().split("\n", 1)
FORMS = {
    "semicolons and decimal commas": saved(sep=";", decimal=","),
    "quoted decimal commas": saved(decimal=","),
    "tabs": saved(sep="\t"),
    "pipes": saved(sep="|"),
    "byte-order mark": "\ufeff" + saved(),
    "CRLF": saved(lineterminator="\r\n"),
    "CR": saved(lineterminator="\r"),
    "spaces": lines(lambda line: " " + line.replace(",", " , ") + " "),
    "all quoted": saved(quoting=1),
    "upper-case header": f"{HEADER.upper()}\n{BODY}",
    "title rows": f'Patients, 2020\n"ill\nor not",,,\n\n{saved()}',
    "title rows and semicolons": "A, b, c, d\n" + saved(sep=";", decimal=","),
    "blank rows": lines(lambda line: f"{line}\n\n,,,,,,,"),
    "empty lines": lines(lambda line: f"{line}\n"),
    "class case": with_cell("ill", patients().ill[3].title()),
    **{
        f"ages as {unit}": with_unit(unit)
        for unit in ("{}%", "{} years", "{}kg", "${}", "{} €", "EUR {}", "{} kg/m2")
    },
    "dollars with thousands": saved(grouped(",.").assign(dose=lambda f: "$" + f.dose)),
    "euros with thousands": saved(grouped(".,").assign(dose=lambda f: f.dose + " €"), sep=";"),
    "a column of points among commas": saved(
        patients().assign(age=lambda f: f.age.astype(str) + ",0"), sep=";"
    ),
    "cells of several lines": saved(patients().assign(record=lambda f: f.record + ",\n so")),
    "trailing delimiters": lines(lambda line: f"{line},,"),
    "saved index": patients().to_csv(),
    "totals": saved() + "Total,,13000,350000,,,,\n",
    "totals with a target": saved() + "Grand Total,,13000,350000,,,,120\n",
    "footnote": saved() + "\nSource: the registry\n",
    "thousands": saved(grouped(",.")),
    "European thousands": saved(grouped(".,"), sep=";"),
    "day first": saved(date_format="%d/%m/%Y"),
    "month first": saved(date_format="%m/%d/%y"),
    "named months": saved(date_format="%d %b %Y"),
    "yes and no": saved(
        patients().assign(smoker=lambda f: f.smoker.map({True: "Yes", False: "NO"}))
    ),
    "category case": saved(
        patients().assign(ward=lambda f: f.ward.where(f.age > 50, f.ward.str.upper()))
    ),
    **{
        f"missing as {mark}": saved(na_rep=mark)
        for mark in ("?", "NA", "n/a", "#N/A", " ? ", "N/a", ".", "-")
    },
}


def assert_same(data, clean=None):
    clean = clean or read(patients())
    assert data.fingerprint() == clean.fingerprint()
    assert [name.lower() for name in data.spec["columns"]] == clean.spec["columns"]
    assert data.spec["classes"] == clean.spec["classes"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("block", [checked_lines.BLOCK_CELLS, 1])
def test_a_saved_form_gives_the_clean_rows(form, block, monkeypatch):
    monkeypatch.setattr(checked_lines, "BLOCK_CELLS", block)
    assert_same(read(write(FORMS[form])))


def test_a_column_may_change_its_look_far_down_a_file():
    pairs = [("007", "x7"), ("True", "1"), ("1", "TRUE"), ("", "a"), ("", "True"), ("1.5", " ? ")]
    pairs += [("12", '"1,5"'), ("950", "1.950"), ("1", "2.5"), ("NA", "3"), ("1", "9" * 25)]
    header = ",".join(f"c{at}" for at in range(len(pairs)))
    rows = [",".join(pair[row >= 590] for pair in pairs) for row in range(600)]
    # pandas infers types in chunks of a million cells.
    filler = "".join(f",f{at}" for at in range(2100))
    wide = "\n".join([header + filler, *(row + ",0" * 2100 for row in rows)])
    found = read_sheet(write(wide), ["c0"], Format())
    wanted = read_sheet(write("\n".join([header, *rows])), ["c0"], Format())
    assert found.doubts == wanted.doubts
    for name, column in wanted.columns.items():
        pd.testing.assert_series_equal(*map(cells.categories, (found[name], column)), obj=name)


@pytest.mark.parametrize("form", [f for f in FORMS if not f.startswith(("totals", "blank"))])
def test_a_saved_form_gives_the_clean_predictions(form):
    model = fit(method("ERM"), read(patients()), 1)
    pd.testing.assert_frame_equal(predict(model, write(FORMS[form])), predict(model, patients()))


def test_naming_utf8_keeps_a_byte_order_mark_out_of_the_header():
    assert_same(read(write(FORMS["byte-order mark"]), encoding="UTF8"))


def test_parquet_and_workbooks():
    patients().to_parquet("a.parquet")
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame({"About": ["These are patients"]}).to_excel(book, sheet_name="Notes")
        patients().to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
    assert_same(read("a.parquet"))
    assert_same(read("a.xlsx"))


def test_two_fitting_sheets_need_a_choice():
    with pd.ExcelWriter("a.xlsx") as book:
        patients(seed=1).to_excel(book, sheet_name="old")
        patients().to_excel(book, sheet_name="new")
    with pytest.raises(UserError, match=r"several sheets.*old, new"):
        read("a.xlsx").describe()
    assert_same(read("a.xlsx", sheet="new"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_then_read(encoding):
    path = write(saved().encode(encoding))
    with pytest.raises(UserError, match=f"encoding option.*{encoding}"):
        read(path).describe()
    assert_same(read(path, encoding=encoding))


@pytest.mark.parametrize("path", ["sites", "sites/*.csv"])
def test_each_file_is_an_environment(path, tmp_path):
    (tmp_path / "sites").mkdir()
    for at, (name, rows) in enumerate(patients().groupby("site")):
        options = {"sep": ";", "decimal": ","} if at else {}
        order = rows.columns[1:][:: -1 if at else 1]
        rows[order].to_csv(f"sites/{name}.csv", index=False, **options)
    write("junk", "sites/.hidden.csv")
    data = read(path, env=None)
    assert data.env_names("train") == ["São Paulo", "north"]
    for name, rows in read(patients()).rows("val").items():
        found, all_rows = data.rows("val")[name], torch.arange(len(rows))
        torch.testing.assert_close(found.inputs(all_rows), rows.inputs(all_rows))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_cell("dose", "high"), r"file.csv, row 5, column 'dose': 'high' is not a finite"),
        ("Title\n\n" + with_cell("age", "<20", 2), r"row 6, column 'age': '<20'"),
        (with_cell("age", "inf"), "row 5, column 'age'"),
        (with_cell("seen", "soon"), "row 5, column 'seen': 'soon' is not a date"),
        (with_cell("seen", "2020-02-31"), "is not a date"),
        (
            saved(patients().assign(seen="01/02/2024")),
            "'01/02/2024' is an ambiguous date.*date_order",
        ),
        (with_cell("site", None), "row 5, column 'site': the cell names no environment"),
        (with_cell("site", "North"), "'North' differs from 'north' only in case"),
        (with_cell("age", "5k"), "row 5, column 'age': '5k' is not a finite"),
        (
            with_unit("{} kg").replace(" kg", " lb", 9),
            "row 2, column 'age'.*'.. lb' has another unit",
        ),
        (with_cell("dose", "#DIV/0!"), "row 5, column 'dose': '#DIV/0!' is a formula's error"),
        (with_cell("ward", "#REF!"), "row 5, column 'ward': '#REF!' is a formula's error"),
        (with_cell("dose", "1200,5"), "row 5, column 'dose': '1200,5' has another decimal mark"),
        (saved(patients().assign(dose="1,500")), "'1,500' could separate decimals or thousands"),
        (saved().replace("ward", "AGE"), "more than one column named age"),
        (saved() + "north,R1,1,2,a,True,2020-01-01,yes,7\n", "row 242 has more cells"),
        (saved().replace("site", "sites"), "No column 'site' in file.csv. Did you mean 'sites'"),
        (saved() + saved(), "row 242|'site' has 1 row"),
        (HEADER, "no rows"),
        ("\n", "is empty"),
    ],
    ids=lambda value: value[:30],
)
def test_an_unclear_file_is_refused_with_its_cause(text, message):
    with pytest.raises(UserError, match=message):
        read(write(text)).describe()


def test_inference_is_reported_and_can_be_overridden():
    frame = patients().assign(row=range(240), same=1)
    frame.loc[:2, "ill"] = None
    notes = " ".join(read(frame).describe())
    for said in ("Dropped 3 row(s) with no ill", "identifiers: record, row", "empty: same"):
        assert said in notes
    assert "Numbers: age, dose. Booleans: smoker. Categories: ward. Dates: seen." in notes
    data = read(frame, features=["AGE", "row"], categorical=["age"])
    assert [c["kind"] for c in data.spec["inputs"]["columns"]] == ["category", "number"]
    assert "dose" not in read(frame, drop=["dose"]).spec["columns"]
    with pytest.raises(UserError, match="features lists ill"):
        read(frame, features=["ill"]).describe()


@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        ([0.0, 1.0], None, [0, 1]),
        ([-1, 1], None, [-1, 1]),
        ([True, False], None, ["False", "True"]),
        ([1, 2, 3, 4], None, [1, 2, 3, 4]),
        ([3, 4, 5, 10], None, []),
        ([3, 4, 5, 10], "classification", [3, 4, 5, 10]),
        ([0, 1], "regression", []),
    ],
)
def test_the_task(values, task, classes):
    path = write(saved(patients().assign(ill=np.resize(values, 240))))
    assert read(path, task=task).spec["classes"] == classes


@pytest.mark.parametrize(("name", "wanted"), [("NA", "NA"), ("NO", False), ("01", 1), ("2.0", 2)])
def test_environment_names_that_readers_and_yaml_would_change(name, wanted):
    data = read(write(saved().replace("west", name)), test_envs=[wanted])
    assert data.env_names("test") == [name.removesuffix(".0")]


def test_preprocessing_sees_training_rows_only():
    frame, data = patients(), read(patients())
    train = torch.cat([rows.positions for rows in data.rows("train").values()]).numpy()
    others = ~frame.index.isin(train)
    frame.loc[others, ["dose", "ward"]] = 1e6, "new"
    assert read(frame).spec["inputs"] == data.spec["inputs"]


def test_a_group_stays_on_one_side_in_all_environments():
    frame = patients().assign(patient=np.arange(240) // 7)
    data = read(frame, group="patient")
    train, val = (
        {frame.patient[at] for rows in data.rows(split).values() for at in rows.positions.tolist()}
        for split in ("train", "val")
    )
    assert len(val) >= 5 and not train & val and "patient" not in data.spec["columns"]


def test_an_unlabelled_sum_is_not_a_row():
    frame = patients()[["age", "dose"]]
    data = Table(write(f"{saved(frame)}{frame.age.sum()},{frame.dose.sum()}\n"), "age")
    assert "Dropped 1 row(s) of totals: file.csv, row 242." in data.describe()


def test_encoding_by_the_batch_changes_nothing(monkeypatch):
    ahead = next(iter(read(patients()).train_dataloader()))
    monkeypatch.setattr(loaded, "ENCODED_AHEAD", 0)
    torch.testing.assert_close(next(iter(read(patients()).train_dataloader())), ahead)


def test_numbers_far_from_zero_keep_their_differences():
    x = np.random.default_rng(0).normal(size=400)
    frame = pd.DataFrame({"x": 1e9 + x, "y": 1e10 + x})
    model = fit(
        method("ERM", backbone="linear", backbone_args={}), Table(frame, "y", features=["x"]), 300
    )
    assert np.abs(predict(model, frame).prediction - frame.y).mean() < 0.05


def test_limits():
    frame = patients(6000)
    for options, message in [
        ({"env": "level", "test_envs": None}, "6,000 environments, and the limit is 1,000"),
        ({"target": "level", "task": "classification"}, "limit is 2,000"),
    ]:
        with pytest.raises(UserError, match=message):
            read(frame.assign(level=np.linspace(0, 1, 6000)), **options).describe()


@pytest.mark.parametrize("seed", range(12))
def test_any_table_comes_back_as_the_predictions_that_were_scored(seed):
    rng, rows = np.random.default_rng(seed), 150
    makers = [
        lambda: rng.normal(rng.normal() * 100, 10 ** rng.uniform(-3, 4), rows).round(6),
        lambda: rng.integers(0, rng.integers(2, 9), rows),
        lambda: rng.choice(["x, y", 'say "a"', "=1", "é", "a;b"], rows),
        lambda: rng.choice([True, False], rows),
        lambda: pd.Timestamp("2021-03-01") + pd.to_timedelta(rng.integers(0, 10**6, rows), "min"),
    ]
    frame = pd.DataFrame({f"c {at}": rng.choice(makers)() for at in range(rng.integers(2, 7))})
    frame = frame.mask(rng.random(frame.shape) < 0.05)
    frame["site"] = rng.choice(["east", "north", "west"], rows)
    frame["ill"] = rng.choice(["p", "q", "r"], rows) if seed % 2 else rng.normal(50, 9, rows)
    style = [{}, {"sep": ";", "decimal": ","}, {"sep": "\t", "na_rep": "?"}][seed % 3]
    model = fit(method("ERM"), read(write(saved(frame, **style))), 5)
    held = frame[frame.site == "west"].sample(frac=1, random_state=seed)
    new = held.assign(extra=1)[rng.permutation([*frame.columns[:-2], "extra"])]
    found, y = predict(model, write(saved(new), "new.csv")).prediction, held.ill.to_numpy()
    metric, value = (
        ("accuracy", (found == y).mean()) if seed % 2 else ("mse", ((found - y) ** 2).mean())
    )
    assert value == pytest.approx(model.scores["test"][metric]["worst"], rel=1e-5)


def test_the_wine_files_load_as_they_are(shared):
    spec = Table(shared / "wine", "quality").spec
    assert spec["train_envs"] == ["winequality-red", "winequality-white"]
    assert (spec["task"], spec["input_shape"]) == ("regression", [11])
