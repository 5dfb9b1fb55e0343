import numpy as np
import pytest
import torch
from helpers import fit, method
from sklearn import metrics
from tcri_lightning.datamodules import FromDatasets

from tcri_lightning.core.scores import summarize


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_scores_are_exact_on_100_uneven_environments(classes):
    def draw(rows):
        y = torch.arange(rows) % classes if classes else 1e3 * torch.randn(rows) + 5e3
        return torch.randn(rows, 2) + y[:, None] / y.max(), y

    envs = {f"e{at}": draw(7 + 3 * at) for at in range(102)}
    held = list(envs)[:100]
    model = fit(method("ERM"), FromDatasets(envs, test_envs=held))
    slow = {}
    for name in held:
        y, p = envs[name][1].numpy(), model(envs[name][0]).detach().numpy()
        if classes:
            area = metrics.roc_auc_score(y, p[:, 1] if classes == 2 else p, multi_class="ovr")
            slow[name] = {"accuracy": (p.argmax(1) == y).mean(), "auroc": area}
            slow[name]["nll"] = metrics.log_loss(y, p)
        else:
            slow[name] = {"mse": ((p - y) ** 2).mean(), "mae": abs(p - y).mean()}
            slow[name]["r2"] = metrics.r2_score(y, p)
    for metric, summary in model.scores["test"].items():
        values = {name: slow[name][metric] for name in held}
        worst = (max if metric in ("mse", "mae", "nll") else min)(values.values())
        assert summary["envs"] == pytest.approx(values, rel=1e-4, abs=1e-5)
        assert summary["mean"] == pytest.approx(np.mean(list(values.values())), rel=1e-4)
        assert summary["worst"] == pytest.approx(worst, rel=1e-4)
        assert values[summary["worst_env"]] == worst


def test_an_undefined_value_is_never_the_worst():
    found = summarize({"a": 0.9, "b": float("nan"), "c": 0.7}, higher_is_better=True)
    assert found["envs"]["b"] is None
    assert (found["worst"], found["worst_env"], found["mean"]) == (0.7, "c", 0.8)


def test_one_class_has_no_auroc_and_an_unseen_class_is_an_error():
    x, y = torch.randn(40, 2), torch.arange(40) % 2
    envs = {"train": (x, y), "one": (x, 0 * y), "new": (x, 0 * y + 5)}
    scores = fit(method("ERM"), FromDatasets(envs, test_envs=["one", "new"])).scores["test"]
    assert scores["auroc"]["worst"] is None and scores["accuracy"]["envs"]["new"] == 0
