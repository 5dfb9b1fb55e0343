"""Adapting to a new site: the mathematics on made-up readings, then whole runs."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import ROOT, fit, method, read_json, sites, snapshot, trainer

import tcri_lightning
from tcri_lightning import UserError, adapt
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import task_like
from tcri_lightning.models.fitted import Fitted
from tcri_lightning.runs import adapting
from tcri_lightning.runs.checkpoints import read_checkpoint
from tcri_lightning.shift.adapting import Home, Signal, Site, describe_home, find_steps
from tcri_lightning.shift.relearning import find_overlap, find_trace

NONE = torch.zeros(0, dtype=torch.long)
HOME = Home(noise=1.0, shares=[0.5, 0.5])


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def chain(rows, slope, reads=(0.0, 0.0)):
    """Readings of a perfect stable predictor, whose errors have a variance of 1, and targets."""
    causes = normal(rows, 2)
    y = causes[:, 0] + normal(rows)
    effect = slope * y + causes @ causes.new_tensor(reads) + 0.5 * normal(rows) + 3
    return {"outputs": causes[:, :1], "inputs": causes, "shifting": effect[:, None]}, y


def votes(rows, agree, trace=0.0):
    """The same for two classes, and a vote that agrees with the class in a share of the rows."""
    y = torch.randint(2, [rows])
    vote = torch.where(torch.rand(rows) < agree, y, 1 - y)
    odds = 2 * (y - 0.5) + 2**0.5 * normal(rows) + trace * (vote - 0.5)
    return {
        "outputs": torch.stack([-odds, odds], 1) / 2,
        "shifting": torch.eye(2)[vote].double(),
    }, y


def divided(reads=(0.0, 0.0)):
    """A signal as training would describe it."""
    parts = [chain(2000, slope, reads) for slope in (0.5, 1.5)]
    x, z = (torch.cat([own[name] for own, _ in parts]) for name in ("inputs", "shifting"))
    y, env = torch.cat([y for _, y in parts]), torch.arange(4000) // 2000
    return Signal("it", True, find_overlap(x, z, y, env, task_like(z, y), ()))


def adapted(readings, y, signal=None, labels=0, prevalence=False, home=HOME):
    """The outputs after all steps, and what those said."""
    site, task = Site(readings, torch.arange(labels), y[:labels]), task_like(readings["outputs"], y)
    steps = find_steps(site, task, home, signal, prevalence).values()
    said = " ".join(step.said for step in steps)
    return sum((step.added(readings) for step in steps), readings["outputs"]), said


def mse(outputs, y):
    return float((outputs[:, 0] - y).square().mean())


@pytest.mark.parametrize("reads", [(0.0, 0.0), (1.5, -1.0)])
def test_a_reversed_effect_is_used_as_well_as_labels_would_allow(reads):
    readings, y = chain(4000, -1.0, reads)
    best = 1 / (1 + 1 / 0.5**2)
    assert mse(adapted(readings, y, divided(reads))[0], y) == pytest.approx(best, rel=0.1)


@pytest.mark.parametrize(
    ("rows", "slope", "reads", "reason"),
    [
        (20, -1.0, (0.0, 0.0), "20 rows are too few"),
        (2000, 0.0, (0.0, 0.0), "no relation"),
        (2000, 1.0, (0.0, 2.0), "depends on the stable inputs"),
        (2000, 0.0, (2.0, 0.0), "more closely than the target can"),
    ],
)
def test_the_stable_predictor_is_kept_with_a_reason(rows, slope, reads, reason):
    readings, y = chain(rows, slope, reads)
    outputs, said = adapted(readings, y, divided())
    assert reason in said and torch.equal(outputs, readings["outputs"])


def test_labels_refute_a_relation_that_unlabelled_rows_would_believe():
    readings, y = chain(2000, -0.3, (0.8, 0.0))
    assert mse(adapted(readings, y, divided())[0], y) > 1.5
    outputs, said = adapted(readings, y, divided(), labels=50)
    assert "would do harm" in said and mse(outputs, y) < 1.05


def test_a_vote_gets_its_odds_at_the_site_despite_a_trace_of_it():
    home, y = votes(20_000, 0.8, trace=0.6)
    rows = Outputs(home["outputs"], y, torch.arange(len(y)) % 2, task_like(home["outputs"], y))
    readings, y = votes(20_000, 0.15, trace=0.6)
    truth = readings["outputs"].diff() + readings["shifting"].diff() * (np.log(0.15 / 0.85) - 0.3)
    with_trace, without = (
        (adapted(readings, y, Signal("it", trace=trace))[0].diff() - truth).abs().mean()
        for trace in (find_trace(rows, home["shifting"]), None)
    )
    assert with_trace < 0.15 < without


def test_clusters_that_say_nothing_of_the_class_are_not_believed():
    readings, y = votes(3000, 0.5)
    assert torch.equal(adapted(readings, y, Signal("it"))[0], readings["outputs"])


def test_prevalence_is_corrected_only_if_asked_and_believable():
    readings, y = votes(8000, 0.5)
    assert "do not show" in adapted(readings, y, prevalence=True)[1]
    far = {"outputs": readings["outputs"] + torch.tensor([0.0, 5.0])}
    assert "nearly every row" in adapted(far, y, prevalence=True)[1]
    kept = (y == 0) | (torch.rand(len(y)) < 0.2)
    readings, y = {"outputs": readings["outputs"][kept]}, y[kept]
    assert torch.equal(adapted(readings, y)[0], readings["outputs"])
    share = adapted(readings, y, prevalence=True)[0].softmax(1)[:, 1].mean()
    assert abs(share - y.double().mean()) < 0.02


def test_training_sites_count_equally_and_their_offsets_are_no_noise():
    env = (torch.arange(4000) >= 400).long()
    y = normal(4000) + 3 * env
    rows = Outputs(torch.zeros(4000, 1).double(), y, env, task_like(y[:, None], y))
    assert describe_home(rows)["noise"] == pytest.approx(1, abs=0.1)
    rows = Outputs(normal(4000, 2), env, env, task_like(normal(1, 2), env))
    assert describe_home(rows)["shares"] == pytest.approx([0.5, 0.5])


def test_few_labels_mend_a_real_change_and_little_else():
    ratios = []
    for _ in range(20):
        readings, y = chain(1000, 0.0)
        ratios.append(mse(adapted(readings, y, labels=50)[0], y) / mse(readings["outputs"], y))
    assert np.mean(ratios) < 1.02
    y = y + 2 - readings["inputs"][:, 1]
    assert mse(readings["outputs"], y) > 5 and mse(adapted(readings, y, labels=50)[0], y) < 1.3
    assert "too few" in adapted(readings, y, labels=9)[1]


@pytest.mark.parametrize("kind", ["classes", "labels", "numbers"])
def test_labels_correct_every_kind_of_target(kind):
    x = normal(1000, 3)
    y = {"classes": (-x).argmax(1), "labels": (x < 0).long(), "numbers": -x}[kind]
    task, readings = task_like(x, y), {"outputs": x, "inputs": x}
    after = adapted(readings, y, Signal("it") if y.ndim > 1 else None, labels=100)[0]
    assert task.losses(after, y).mean() < 0.3 * task.losses(x, y).mean()


def table(site, slope, rows=600, seed=0):
    rng = np.random.default_rng([seed, *site.encode()])
    dose, age, error, noise = rng.normal(size=(4, rows))
    y = dose + 0.5 * age + error
    columns = {"dose": dose, "age": age, "marker": slope * y + 0.5 * noise, "level": 10 * y + 50}
    return pd.DataFrame(columns | {"site": site}).round(4)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run that dropped the marker, whose slope is reversed at the held-out site."""
    folder = tmp_path_factory.mktemp("adapt")
    slopes = {"a": 0.5, "b": 1.0, "c": 2.0, "new": -1.5}
    pd.concat([table(*pair) for pair in slopes.items()]).to_csv(folder / "all.csv", index=False)
    options = {"test_envs": ["new"], "max_steps": 40, "run": folder / "run"}
    found = tcri_lightning.fit(folder / "all.csv", "level", "site", **options)
    assert found.verdict.dropped == ["marker"]
    return found


def test_an_adapted_run_predicts_tests_and_exports(run, tcri):
    before, rows = snapshot(run.path), table("new", -1.5)
    rows[:300].drop(columns="level").to_csv("site.csv", index=False)
    said = tcri("adapt", "--run", run.path, "--input", "site.csv", "--output", "local")
    assert "Relearned the use of marker from 300 rows" in said and snapshot(run.path) == before
    assert "test" not in read_json("local/results.json")

    label, said = "adapted to site.csv, without labels", tcri("test", "--run", "local")
    assert f"scores of a model {label}" in said and "300 of the 600 rows of new" in said
    results = read_json("local/results.json")
    assert results["adaptation"]["used"] == ["relearning"] and label in results["test_notes"][0]
    assert results["test"]["mse"]["mean"] < 0.2 * run.scores["test"]["mse"]["mean"]
    assert "stable predictor's scores" in tcri("validate", "--run", "local")

    assert label in tcri("predict", "--run", "local", "--input", "site.csv", "--output", "p.csv")
    predicted = pd.read_csv("p.csv")["prediction"]
    assert (predicted - rows["level"][:300]).std() < 4.5
    assert Fitted.restore(read_checkpoint(Path("local/model.ckpt"))) is not None
    tcri("export", "--run", "local", "--output", "m.onnx")
    about = read_json("m.json")
    inputs = {"inputs": rows[about["columns"]][:300].to_numpy("float32")}
    [exported] = onnxruntime.InferenceSession("m.onnx").run(None, inputs)
    assert about["adaptation"]["site"] == "site.csv"
    np.testing.assert_allclose(exported, predicted, atol=1e-3)

    assert "adapted run" in tcri("fit", "--config", "local/config.yaml", "--run", "local", status=2)


def test_adapting_copies_the_model_and_starts_from_the_stable_one(run):
    first, second = (table("new", slope).drop(columns="level") for slope in (-1.5, 1.0))
    stable, once = run.predict(second), adapt(run, second)
    twice = adapt(adapt(run, first), second, "local")
    pd.testing.assert_frame_equal(run.predict(second), stable)
    assert run.adaptation is None and "test" in run.scores and "test" not in once.scores
    for model in (twice.model, tcri_lightning.load("local")):
        pd.testing.assert_frame_equal(tcri_lightning.predict(model, second), once.predict(second))
    kept = adapt(run, second[:10])
    assert not kept.adaptation.used and "stable predictor was kept" in kept.adaptation.label
    pd.testing.assert_frame_equal(kept.predict(second), stable)


def test_labels_stay_with_their_rows(run, monkeypatch):
    monkeypatch.setattr(adapting, "sample_rows", lambda spec: 0)
    rows = table("new", 0.0, rows=9000)
    truth = rows["level"] + 20 * rows["age"]
    given = truth.where(rows.index % 150 == 7)
    given[157] = 1e9
    site = rows.assign(level=given)
    site.loc[:3, ["dose", "age", "marker"]] = np.nan
    found = adapt(run, site)
    assert (found.adaptation.rows, found.adaptation.labelled) == (8996, 59)
    assert any("far from all others" in note for note in found.notes)
    assert (found.predict(rows)["prediction"] - truth).std() < 12
    renamed = adapt(run, site.rename(columns={"level": "lab"}), target="lab")
    for other in (renamed, adapt(run, site.drop(columns="level"), labels=given.to_numpy())):
        pd.testing.assert_frame_equal(other.predict(rows), found.predict(rows))
    assert not adapt(run, site, labels=False).adaptation.used
    assert not adapt(run, site.assign(level=np.nan)).adaptation.labelled


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prevalence": True}, "one class a row"),
        ({"target": "levle"}, "Did you mean 'level'"),
        ({"labels": [1.0, 2.0]}, "600 rows, and 2 labels"),
        ({"labels": "level"}, "Name a column as target"),
        ({"prevalance": True}, "Did you mean 'prevalence'"),
    ],
)
def test_mistakes_write_nothing(run, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        adapt(run.path, table("new", 1.0), "local", **options)
    assert not (tmp_path / "local").exists()


def test_no_folder_is_overwritten(run):
    before = snapshot(run.path.parent)
    for output in (run.path, run.path.parent, run.path.parent / "all.csv"):
        with pytest.raises(UserError, match="already holds something"):
            adapt(run, table("new", 1.0), output)
    assert snapshot(run.path.parent) == before


def test_a_trainer_labels_adapted_scores_and_training_on_forgets_the_adapter():
    data = sites()
    model = fit(method("ERM"), data)
    [rows] = data.rows("test").values()
    np.save("site.npy", rows.inputs(torch.arange(len(rows))).numpy())
    local = adapt(model, "site.npy", labels=rows.y).model
    [logged] = trainer().test(local, sites(), verbose=False)
    assert logged["adapted/test/mse/mean"] < model.scores["test"]["mse"]["mean"]
    assert fit(local.train(), sites()).adaptation is None


def test_images_in_class_folders_have_labels(photos, tcri):
    options = {"source": "ImageFolders", "model": "ERM", "test_envs": ["b"], "image_size": 8}
    tcri_lightning.fit(photos, run="run", max_steps=30, batch_size=4, **options)
    # At this site, the names are the other way round.
    for old, new in (("red", "x"), ("blue", "red"), ("x", "blue")):
        (photos / "b" / old).rename(photos / "b" / new)
    words = ["adapt", "--run", "run", "--input", photos / "b", "--output"]
    assert "Label some rows" in tcri(*words, "kept", "--ignore_labels")
    assert "with 20 labels" in tcri(*words, "local")
    assert "flatter" in tcri("test", "--run", "local")
    assert "was kept" in tcri("test", "--run", "kept")
    scores = [read_json(f"{run}/results.json")["test"]["accuracy"] for run in ("kept", "local")]
    assert [each["mean"] for each in scores] == [0, 1]


def test_a_separated_branch_is_relearned_and_saved():
    envs = {}
    for name, agree in {"a": 0.95, "b": 0.8, "new": 0.05}.items():
        readings, y = votes(3000, agree)
        x = torch.cat([readings["outputs"][:, 1:], 5 * readings["shifting"] - 2.5], 1)
        envs[name] = x.float(), y
    data = tcri_lightning.FromDatasets(envs, test_envs=["new"])
    model = fit(method("TCRI-staged", stage_steps=30, lr=0.03, choose=False), data, 150)
    np.save("site.npy", x[:1500].numpy())
    found = adapt(model, "site.npy", "local")
    assert "the specific branch from 1,500 rows" in found.adaptation.summary[0]
    stable, local = (
        (each(x[1500:].float()).argmax(1) == y[1500:]).double().mean()
        for each in (model, tcri_lightning.load("local"))
    )
    assert stable < 0.8 and local > 0.92


def test_a_run_of_format_1_says_what_it_lacks_and_takes_labels():
    stored = ROOT / "tests" / "format1"
    said = " ".join(adapt(stored / "split", stored / "chain.csv", "local").adaptation.summary)
    assert "an earlier release" in said and "labelled rows" in said
    assert tcri_lightning.load("local").adaptation.labelled
