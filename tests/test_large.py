"""Parquet tables that are read in chunks into a cache, here with the sizes lowered."""

import os
import pickle
import resource
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import fit, method, patients, read_json, same_weights, sites
from pyarrow.parquet import write_table

from tcri_lightning import Table
from tcri_lightning.core.spec import Serving
from tcri_lightning.data import cache, serving
from tcri_lightning.data.cache import Cache
from tcri_lightning.data.mapped import MappedRows
from tcri_lightning.data.tables import limits, parquet, scanning, streamed
from tcri_lightning.errors import UserError


@pytest.fixture
def large(monkeypatch):
    """Makes every table large, with chunks and samples of so many rows."""

    def lower(chunk=500, sample=scanning.SAMPLE):
        monkeypatch.setattr(limits, "LOADED_ROWS", 10)
        monkeypatch.setattr(parquet, "MAX_CHUNK_ROWS", chunk)
        monkeypatch.setattr(scanning, "SAMPLE", sample)
        monkeypatch.setattr(streamed, "RUN", 16)
        monkeypatch.delattr(pd, "read_parquet")

    return lower


def read(frame=None, path="t.parquet", **options):
    if frame is not None:
        frame.to_parquet(path)
    return Table(path, **{"target": "y", "env": "site", "cache": "cache"} | options)


def plain(rows=2000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"site": np.resize(list("abcd"), rows), "x": rng.normal(size=rows)})
    return frame.assign(ward=rng.choice(["u", "v"], rows), y=frame.x + rng.normal(size=rows))


def served(data):
    found = {"spec": repr(data.spec | {"digest": ""}), "said": sorted(data.describe())}
    for split in ("train", "val", "test"):
        for name, rows in data.rows(split).items():
            own = [rows.inputs(torch.arange(len(rows))), rows.y, rows.groups, rows.attributes]
            found[split, name] = [None if each is None else each.tolist() for each in own]
            found[split, name].append(data.where(name, int(rows.positions[-1])))
    return found


def entries():
    return {path: (path / "entry.json").stat().st_mtime_ns for path in Path("cache").glob("tcri-*")}


@pytest.mark.parametrize("case", ["classes", "numbers", "several", "files"])
def test_chunks_give_what_loading_gives(large, case):
    frame = patients(300).assign(cost=np.random.default_rng(0).normal(50, 5, 300))
    frame["patient_id"] = np.arange(300) // 6
    frame.loc[[3, 150], ["ill", "cost"]] = None
    frame.loc[280, ["ill", "cost"]] = ["YES", -999.0]
    frame.loc[[30, 250], "dose"] = -9999.0
    frame.loc[2::3, "ward"] = frame.ward[2::3].replace("a", "z")
    options = {"target": "ill", "test_envs": ["west"], "attribute": "smoker"}
    if case in ("numbers", "several"):
        options = {"target": "cost" if case == "numbers" else ["cost", "age"], "drop": ["ill"]}
        options["group"] = "patient_id"
    if case == "files":
        Path("parts").mkdir()
        for site, part in frame.groupby("site"):
            part.drop(columns="site").to_parquet(f"parts/{site}.parquet")
        frame, options = (
            None,
            {"target": "ill", "test_envs": ["west"], "path": "parts", "env": None},
        )
    loaded = read(frame, **options)
    expected = served(loaded)
    assert not Path("cache").exists()
    large(chunk=110)
    assert served(read(**options)) == expected
    built = entries()
    again = read(**options)
    assert served(again) == expected and entries() == built
    assert again.objections == loaded.objections
    trained = read(**options)
    trained.use_spec(again.spec, {})
    assert trained.same_training_rows()


def test_the_same_model_is_trained_with_workers_that_get_no_rows(large):
    expected = fit(method("ERM"), read(plain(), test_envs=["d"]), 5)
    large()
    data = read(test_envs=["d"], num_workers=1)
    model = fit(method("ERM"), data, 5)
    assert same_weights(model, expected) and model.scores == expected.scores
    inputs = data.rows("val")["a"].x
    assert len(pickle.dumps(inputs.raw)) < 1000
    index = torch.tensor([1999, 0, 7])
    assert pickle.loads(pickle.dumps(inputs)).read(index, None).equal(inputs.read(index, None))


def test_what_is_rare_survives_sampling(large):
    large(sample=64)
    frame = plain().assign(flag=0, y=lambda f: np.where(f.y > 0, "yes", "no"))
    frame.loc[1960:1964, "ward"], frame.loc[1970:1974, "flag"] = "rare", 1
    frame.loc[1980, "y"], frame.loc[1990:, "site"] = "maybe", "late"
    cells = pa.Table.from_pandas(frame.drop(columns="ward"))
    write_table(cells.append_column("ward", pa.array(list(frame.ward), "string_view")), "t.parquet")
    spec = read().spec
    columns = {column["name"]: column for column in spec["inputs"]["columns"]}
    assert columns["ward"]["levels"] == ["rare", "u", "v"] and "flag" in columns
    assert spec["classes"] == ["maybe", "no", "yes"] and "late" in spec["train_envs"]
    frame = plain().assign(y=0)
    frame.loc[1500:1503, "y"] = 1
    assert read(frame).spec["counts"] == [1996, 4]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("x", "oops", "t.parquet, row 1999, column 'x'.*not a finite number"),
        ("y", "oops", "t.parquet, row 1999, column 'y'.*not a finite number"),
        ("site", None, "row 1999.*names no environment"),
        ("site", "A", "only in case or spacing"),
    ],
)
def test_a_dirty_cell_late_in_the_file_is_named(large, column, cell, message):
    large(chunk=666, sample=64)
    frame = plain().astype({column: "str"})
    frame.loc[1998, column], frame.loc[5, "y"] = cell, None
    with pytest.raises(UserError, match=message):
        read(frame).describe()
    assert not Path("cache/tcri-partial").exists()


def test_strays_copies_and_leaks_are_found_in_all_rows(large):
    large(sample=64)
    frame = plain()
    frame.loc[[103, 1803], "x"] = [1e9, 2e9]
    frame.loc[1999, ["x", "ward", "y"]] = frame.loc[0, ["x", "ward", "y"]]
    said = "\n".join(read(frame, test_envs=["d"]).describe())
    assert "2 cell(s) of x lie far" in said and "row 104), among others." in said
    assert "1 of 500 held-out rows are identical" in said
    with pytest.raises(UserError, match="leaks"):
        read(frame.assign(twice=2 * frame.y)).describe()


def test_records_whose_rows_lie_far_apart_stay_on_one_side(large):
    large(sample=256)
    frame = plain().assign(tag=[f"t{at % 1000}x" for at in range(2000)], row=range(2000))
    data = read(frame.sample(frac=1, random_state=0).reset_index(drop=True))
    assert data.spec["inputs"]["group"] == "tag"
    assert data.spec["inputs"]["roles"]["row"] == "identifier"
    train, val = (torch.cat([r.groups for r in data.rows(s).values()]) for s in ("train", "val"))
    assert len(train.unique()) + len(val.unique()) == 1000


def test_cells_on_a_records_first_row_get_a_note(large):
    large()
    frame = plain().assign(who=np.arange(2000) // 4)
    frame["ward"] = frame.ward[::4]
    assert "ward seems to stand only" in "".join(read(frame, group="who").describe())
    with pytest.raises(UserError, match="Fill in site"):
        read(frame.assign(site=frame.site[::4]), group="who").describe()


def test_held_out_rows_change_nothing_that_is_fitted(large):
    large(sample=64)
    frame = plain()
    expected = read(frame, test_envs=["d"]).spec
    held = frame.site == "d"
    frame.loc[held, ["x", "y"]] *= 7
    frame.loc[held, "ward"] = "w"
    other = read(frame[~held | (frame.index > 900)], test_envs=["d"])
    assert other.spec == expected and "training saw 'u', 'v'" in other.objections[0]


def test_the_cache_notices_a_changed_file_or_option_and_a_cut_entry(large):
    large()
    frame = plain()
    frame.to_parquet("t.parquet", compression=None)
    first, stamp = read().fingerprint(), Path("t.parquet").stat()
    for raw in Path("cache").glob("*/raw"):
        assert not raw.parent.stat().st_mode & 0o077
        os.truncate(raw, 800)
    assert read().fingerprint() == first
    assert read(missing=["u"]).spec["columns"] == ["x"]
    frame.loc[1999, "x"] += 1
    frame.to_parquet("t.parquet", compression=None)
    os.utime("t.parquet", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert Path("t.parquet").stat().st_size == stamp.st_size and read().fingerprint() != first


def zeros(writer):
    writer.append("zeros", np.zeros(1000, np.uint8))


def test_one_of_several_builds_an_entry_while_the_others_wait():
    built, start = [], threading.Barrier(3)

    def build(writer):
        built.append(threading.Event().wait(0.1))
        writer.append("numbers", np.arange(5))

    def fetch():
        start.wait()
        found.append(Cache("cache").fetch("key", build).arrays["numbers"].whole().tolist())

    found, threads = [], [threading.Thread(target=fetch) for _ in range(3)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert len(built) == 1 and found == [[0, 1, 2, 3, 4]] * 3


def test_the_cache_drops_what_is_unused_or_unfinished_and_nothing_else(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for name in ("tcri-partial", "mine"):
        Path("cache", name).mkdir(parents=True)
        Path("cache", name, "zeros").write_text("left")
    store = Cache("cache")
    store.fetch("used", zeros, 1000)
    unused = store.fetch("unused", zeros, 1000)
    for path in entries():
        os.utime(path, (0, 0))
    store.fetch("used", None)
    store.fetch("new", zeros, 1000)
    assert len(entries()) == 2 and len(store.fetch("used", None).arrays["zeros"]) == 1000
    assert not unused.arrays["zeros"].whole().any() and Path("cache/mine/zeros").exists()
    with pytest.raises(UserError, match="GB are free"):
        store.fetch("vast", zeros, 10**18)
    assert len(entries()) == 2


def test_a_full_disk_leaves_no_entry():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, before[1]))
    try:
        with pytest.raises(UserError, match="set the cache option"):
            Cache("cache").fetch("key", zeros)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(Path("cache").glob("tcri-*"))


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
def test_mapped_rows_do_not_stay_resident(monkeypatch):
    monkeypatch.setattr("tcri_lightning.data.mapped.REGION", 4096)
    values = np.arange(2**20).reshape(-1, 4)
    values.tofile("rows")
    rows = MappedRows(Path("rows"), values.dtype.str, list(values.shape))
    index = np.random.default_rng(0).integers(len(values), size=5000)
    assert (rows[index] == values[index]).all()
    mapping = Path("/proc/self/smaps").read_text().split(str(Path("rows").resolve()))[1]
    assert mapping.split("Rss:")[1].split()[0] == "0"


def test_a_table_keeps_a_bounded_number_of_validation_rows(monkeypatch):
    monkeypatch.setattr(Table, "max_val_rows", 120)
    frame = plain().assign(site=np.repeat(list("abc"), [1500, 450, 50]))
    data = Table(frame, "y", "site")
    assert list(map(len, data.rows("val").values())) == [40, 40, 10] and data.train_rows == 1910
    earlier = Table(frame, "y", "site")
    earlier.use_spec(data.spec | {"migrated": True}, {})
    assert earlier.train_rows == 1600


def test_reserved_rows_are_split_off_once_for_each_share(monkeypatch):
    calls, split, data = [], serving.split_environments, sites()
    monkeypatch.setattr(serving, "split_environments", lambda *a: calls.append(a) or split(*a))
    sizes = []
    for share in (0.5, 0.5, 0.25):
        data.serve(Serving(reserve=share))
        sizes.append(sum(map(len, data.distinct("train").values())))
    assert len(calls) == 2 and sizes[0] == sizes[1] < sizes[2]


def test_the_commands_take_a_large_table(large, tcri):
    large(sample=512)
    frame = plain(4000)
    noise = frame.site.map({"a": 0.1, "b": 0.5, "c": 2, "d": 5})
    frame["effect"] = frame.y + noise * np.random.default_rng(1).normal(size=len(frame))
    frame.to_parquet("t.parquet")
    data = ["--data=Table", "--data.path=t.parquet", "--data.target=y", "--data.env=site"]
    data += ["--data.test_envs=[d]", "--data.cache=cache"]
    tcri("audit", *data, "--run=audit")
    assert read_json("audit/audit.json")["unstable"] == ["effect"]
    tcri("fit", "--model=TCRI", *data, "--trainer.max_steps=10", "--run=run")
    assert "mse" in tcri("validate", "--run=run") and "mse" in tcri("test", "--run=run")
    assert read_json("run/results.json")["verdict"]["dropped"] == ["effect"]
    assert len(list(Path("cache").glob("*/raw"))) == 1


def test_text_beyond_the_limit_is_told_to_become_parquet(monkeypatch, csv):
    monkeypatch.setattr(limits, "MAX_CELLS", 100)
    with pytest.raises(UserError, match="Save it as Parquet"):
        Table(csv, "ill", "site").describe()
