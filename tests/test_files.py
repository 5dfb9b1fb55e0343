"""Formats, broken files, size limits, and the rows that go in and out of `predict`."""

import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from helpers import fit, method, patients, table_options
from pyarrow import parquet
from test_tables import assert_same, read, saved, write

from tcri_lightning import Table, predict
from tcri_lightning.data.tables import limits
from tcri_lightning.errors import UserError

WRITERS = {
    **{
        f"a.csv.{end}": lambda frame, path: frame.to_csv(path, index=False)
        for end in ("gz", "bz2", "xz", "zip")
    },
    "a.feather": pd.DataFrame.to_feather,
    "a.jsonl": lambda f, path: f.to_json(path, orient="records", lines=True, date_format="iso"),
    "a.dta": lambda frame, path: frame.to_stata(path, write_index=False, version=118),
    "a.sav": lambda frame, path: pyreadstat.write_sav(frame.fillna({"ward": ""}), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_gives_the_clean_rows_and_a_cut_copy_an_error(name):
    frame = patients().astype({"smoker": int})
    WRITERS[name](frame, name)
    assert_same(read(name), read(frame))
    write(Path(name).read_bytes()[:700], name)
    with pytest.raises(UserError, match=name):
        read(name).describe()


def test_a_folder_of_compressed_files_names_its_environments(tmp_path):
    (tmp_path / "sites").mkdir()
    for name, rows in patients().groupby("site"):
        rows.drop(columns="site").to_csv(f"sites/{name}.csv.gz", index=False)
    assert read("sites", env=None).env_names("train") == ["São Paulo", "north"]
    write("a,ill\n1,2\n", "sites/north.csv")
    with pytest.raises(UserError, match=r"more than once: north\.csv, north\.csv\.gz"):
        read("sites", env=None).describe()


@pytest.mark.parametrize(
    ("name", "content"), [("a.rds", b"\x1f\x8b\x08\x00\xff"), ("a.json", b'[{"ill": 1}]')]
)
def test_an_unknown_format_is_named_as_such(name, content):
    with pytest.raises(UserError, match="unknown format"):
        read(write(content, name)).describe()


def changed(**lines):
    text = saved().splitlines(keepends=True)
    for number, change in lines.items():
        at = int(number.removeprefix("line")) - 1
        text[at] = change(text[at])
    return "".join(text)


def quote(line):
    return line.replace(",R", ',"R')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (changed(line9=quote), "line 9 opens a quote"),
        (changed(line9=quote, line10=quote), "line 9 opens a quote"),
        (changed(line9=quote, line200=lambda line: line.replace(",R", ',R"')), "line 9 opens"),
        (changed(line241=quote), "line 241 opens a quote"),
        (changed(line9=quote) + saved().split("\n", 1)[1] * 20, "line 9 opens a quote"),
        (changed(line2=lambda line: line.split(",", 1)[1]), "line 2 has 7 cell"),
        (changed(line77=lambda line: "north\n"), "line 77 has 1 cell"),
        (saved()[:-12], "line 241 has 7 cell"),
        (saved() + "São Pa", "line 242 has 1 cell"),
    ],
    ids=lambda value: value[:22],
)
def test_a_broken_line_is_refused_by_its_number(text, message):
    with pytest.raises(UserError, match=f"file.csv, {message}"):
        read(write(text)).describe()


def test_a_workbooks_error_cells_are_refused_unless_the_column_is_unused():
    patients().to_excel("a.xlsx", index=False)
    book = openpyxl.load_workbook("a.xlsx")
    book.active["D4"], book.active["D7"] = "#REF!", "#N/A"
    book.save("a.xlsx")
    with pytest.raises(UserError, match="row 4, column 'dose': '#REF!' is a formula's error"):
        read("a.xlsx").describe()
    assert_same(read("a.xlsx", drop=["dose"]), read(patients(), drop=["dose"]))


def test_sizes_are_checked_before_loading(monkeypatch):
    book = openpyxl.Workbook()
    book.active.append(["site", "ill"])
    book.active["Z1048576"] = 1
    book.save("far.xlsx")
    parquet.write_table(pa.table({"ill": pa.nulls(limits.MAX_ROWS + 1)}), "long.parquet")
    with zipfile.ZipFile("long.csv.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("long.csv", b"\n" * (limits.MAX_ROWS + 2))
    for reader in ("ExcelFile", "read_parquet", "read_csv"):
        monkeypatch.delattr(pd, reader)
    for name, message in {
        "far.xlsx": "reaches to Z1048576",
        "long.parquet": "50,000,001 rows",
        "long.csv.zip": "50,000,001 rows",
    }.items():
        with pytest.raises(UserError, match=message):
            read(name).describe()


def weights(values, others="1,5", sep=";"):
    rows = [sep.join([value, others, str(at % 7)]) for at, value in enumerate(values * 20)]
    return write("\n".join([sep.join("wzy"), *rows]))


@pytest.mark.parametrize(
    ("values", "others", "sep", "options", "wanted"),
    [
        (["950", "1.950", "2.100"], "1,5", ";", {}, [950, 2100]),
        (["950", "1.950", "2.100"], "1", "\t", {}, None),
        (["950", "1.950", "2.100"], "1.5", ",", {}, None),
        (["950", "1.950", "2.100"], "1", "\t", {"decimal": ","}, [950, 2100]),
        (["950", "1,950", "2,100"], "1.5", "\t", {}, [950, 2100]),
        (["6.953", "1.950", "2.100"], "1,5", ";", {}, None),
        (["6.953", "1.950", "2.100"], "1,5", ";", {"decimal": "."}, [1.95, 6.953]),
        (["6.953", "1.95", "2.100"], "1,5", ";", {}, [1.95, 6.953]),
        (["6.953", "1.950", "2"], "1", ",", {}, [1.95, 6.953]),
        (["($1,200.50)", "-$3", "$1,950", "$4"], "1", "\t", {}, [-1200.5, 1950]),
        (["12:30 AM", "9:00 am", "11:45 PM"], "1", ",", {}, [0.5, 23.75]),
    ],
)
def test_a_columns_marks_are_read_rightly_or_refused(values, others, sep, options, wanted):
    data = Table(weights(values, others, sep), "y", **options)
    if wanted is None:
        with pytest.raises(UserError, match=r"column 'w'.*decimals or thousands"):
            data.describe()
    else:
        assert data.spec["inputs"]["columns"][0]["range"] == wanted


@pytest.mark.parametrize("form", ["%m/%d/%y", "%d.%m.%y 00:00", "%d-%b-%y"])
@pytest.mark.parametrize(("first", "years"), [(1940, 65), (1915, 30), (1995, 30)])
def test_two_digit_years(form, first, years):
    days = np.random.default_rng(0).integers(0, years * 365, 240)
    frame = patients().assign(seen=pd.Timestamp(first, 1, 1) + pd.to_timedelta(days, "D"))
    data = read(write(saved(frame, date_format=form)))
    # Nothing in two digits tells 1915 from 2015, unless the stretch would end in the future.
    assert_same(data, read(frame))
    model, one = fit(method("ERM"), data, 1), frame[frame.seen.dt.day > 12].head(1)
    found = predict(model, write(saved(one, date_format=form)))
    assert found.p_yes[0] == predict(model, one).p_yes.iloc[0]


@pytest.mark.parametrize(("years", "form"), [(99, "%m/%d/%y"), (5, "%y-%m-%d")])
def test_two_digit_years_that_could_mean_two_things(years, form):
    days = np.random.default_rng(0).integers(0, years * 365, 240)
    frame = patients().assign(seen=pd.Timestamp("2024-06-01") - pd.to_timedelta(days, "D"))
    with pytest.raises(UserError, match=r"'seen'.*ambiguous with its two-digit year"):
        read(write(saved(frame, date_format=form))).describe()


def test_each_row_in_gives_a_row_out():
    model, frame = fit(method("ERM"), read(patients()), 1), patients(4).set_axis([9, 9, 2, 0])
    whole = predict(model, frame, carry=["smoker"])
    assert whole.index.tolist() == [9, 9, 2, 0] and whole.smoker.equals(frame.smoker)
    header, *rows = saved(frame).splitlines()
    found = predict(model, write("\n".join([header, rows[0], ",,,,,,,", *rows[1:]])))
    assert found.p_yes.drop(1).tolist() == pytest.approx(whole.p_yes.tolist())
    assert found.loc[1].isna().all()
    assert "get no prediction" in found.attrs["notes"][0] and "row 3" in found.attrs["notes"][0]


@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}])
def test_identifiers_are_copied_as_typed(style):
    ids = ["007", "101.002", "10.100.200", "1,5", "12 345", "1.10", "NA", "1e5", "9" * 20]
    path = write(saved(patients(9).assign(record=ids), **style))
    model = fit(method("ERM"), read(patients()), 1)
    assert predict(model, path, carry=["record"]).record.tolist() == ids


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.parquet"])
def test_predict_replaces_only_its_own_columns(name, tcri, csv):
    tcri("fit", "--model", "ERM", *table_options(csv), "--trainer.max_steps=1", "--run=run")
    words = ["predict", "--run=run", "--input", csv, "--output", name]
    tcri(*words)
    tcri(*words)
    own = ["prediction", "p_no", "p_yes"]
    for columns in ([*own, "checked"], ["record", *own], ["prediction"]):
        frame = pd.DataFrame([columns], columns=columns)
        sep = "\t" if name.endswith("tsv") else ","
        content = frame.to_parquet() if "parquet" in name else frame.to_csv(sep=sep, index=False)
        for text in [content, *(["\n" + content] if isinstance(content, str) else [])]:
            before = Path(write(text, name)).read_bytes()
            assert "holds other data" in tcri(*words, status=2)
            assert Path(name).read_bytes() == before
