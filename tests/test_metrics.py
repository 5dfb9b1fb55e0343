import numpy as np
import pytest
import torch
from helpers import fit, method
from sklearn import metrics
from tcri_lightning.datamodules import FromDatasets

from tcri_lightning.core.scores import score, summarize
from tcri_lightning.core.tasks import task_like
from tcri_lightning.runs.resampling import deviations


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
            slow[name]["balanced_accuracy"] = metrics.balanced_accuracy_score(y, p.argmax(1))
            scored = p[:, 1] if classes == 2 else p
            slow[name]["average_precision"] = metrics.average_precision_score(y, scored)
            squares = ((p - np.eye(classes)[y]) ** 2).sum(1).mean()
            slow[name]["brier"] = metrics.brier_score_loss(y, scored) if classes == 2 else squares
            recalls = metrics.recall_score(y, p.argmax(1), average=None)
            slow[name] |= {f"recall_{at}": recall for at, recall in enumerate(recalls)}
        else:
            slow[name] = {"mse": ((p - y) ** 2).mean(), "mae": abs(p - y).mean()}
            slow[name]["r2"] = metrics.r2_score(y, p)
    assert model.scores["test"].keys() == slow["e0"].keys()
    for metric, summary in model.scores["test"].items():
        values = {name: slow[name][metric] for name in held}
        worst = (max if metric in ("mse", "mae", "nll", "brier") else min)(values.values())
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


@pytest.mark.parametrize("classes", [2, 7])
def test_rankings_are_exact_with_ties_absent_classes_and_saturated_probabilities(classes):
    y, env = torch.randint(classes, [600]), torch.randint(5, [600])
    y[(env == 0) & (y == 3)] = 0
    logits = (torch.randn(600, classes) + torch.eye(classes)[y]).double()
    logits = (60 * logits.round() if classes == 2 else 30 * logits)[
        torch.randint(600, [600]).sort()[0]
    ]
    found = score(logits, y, env, task_like(logits, y), list("abcde"))
    for at, name in enumerate("abcde"):
        own, own_y = logits[env == at], y[env == at]
        present = [1] if classes == 2 else own_y.unique().tolist()
        odds = [own[:, c] - own[:, torch.arange(classes) != c].logsumexp(1) for c in present]
        for metric, exact in (
            ("auroc", metrics.roc_auc_score),
            ("average_precision", metrics.average_precision_score),
        ):
            wanted = np.mean([exact(own_y == c, s) for c, s in zip(present, odds, strict=True)])
            assert found[metric]["envs"][name] == pytest.approx(wanted, abs=1e-9)


def test_a_constant_target_has_no_r2():
    y, env = torch.tensor([0.1] * 7 + [0.2, 0.7], dtype=torch.float64), (torch.arange(9) > 6).long()
    outputs = torch.zeros(9, 1, dtype=torch.float64)
    found = score(outputs, y, env, task_like(outputs, y), ["same", "other"])["r2"]
    assert found["envs"]["same"] is None and found["worst_env"] == "other"


@pytest.mark.parametrize("copies", [1, 6])
def test_standard_errors_match_the_spread_over_fresh_rows_and_respect_groups(copies):
    envs, rows = 200, 150
    y = (torch.rand(envs * rows) < 0.3).long()
    logits = torch.stack([0.0 * y, torch.randn(len(y)) + y - 0.5], 1).double()
    y, logits, groups = (v.repeat_interleave(copies, 0) for v in (y, logits, torch.arange(len(y))))
    task, env = task_like(logits, y), groups.numpy() // rows
    found = deviations(task, logits, y, env, envs, groups.numpy() if copies > 1 else None)
    for metric, values in task.measure(logits, y, env, envs).items():
        variance = found[metric].var(1, ddof=1) / found[metric].shape[1]
        assert variance.mean() ** 0.5 == pytest.approx(values.std(), rel=0.15), metric
