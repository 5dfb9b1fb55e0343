"""Each method's loss on one batch against its paper's equation."""

import itertools

import pytest
import torch
from helpers import method, sites
from scipy.stats import norm
from test_functional import rbf, risk, slow_hsic
from torch.testing import assert_close

from tcri_lightning import functional as F
from tcri_lightning.core.batches import Batch


class Step:
    """A built model, one batch, and each environment's features, outputs, targets and risk."""

    def __init__(self, key, classes=0, **options):
        data = sites(classes)
        self.model = model = method(key, **options)
        if key.startswith("TCRI"):
            from helpers import trainer

            made = trainer()
            made.datamodule, data.trainer, model.trainer = data, made, made
        model.build(data.spec, data.train_sample(500))
        model.trainer = None
        model.double()
        batch = next(iter(data.train_dataloader()))
        self.x = [part.x.double() for part in batch.values()]
        self.y = [model.task.encode(p.y) for p in batch.values()]
        self.batch = {
            k: Batch(p.x.double(), p.y if classes else p.y.double()) for k, p in batch.items()
        }
        self.features = [model.network.features(x) for x in self.x]
        self.outputs = [model.network.head(features) for features in self.features]
        self.risks = torch.stack([risk(*pair) for pair in zip(self.outputs, self.y, strict=True)])

    def loss(self):
        return self.model.training_step(self.batch)

    def irm(self):
        pairs = zip(self.outputs, self.y, strict=True)
        return sum(F.irm_penalty(f, y, split_batch=True) for f, y in pairs) / 3


def test_erm():
    step = Step("ERM")
    assert_close(step.loss(), step.risks.mean())


def test_irm_and_its_warm_up():
    step = Step("IRM", penalty_weight=7, warmup=0)
    assert_close(step.loss(), step.risks.mean() + 7 * step.irm())
    step.model.warmup, step.model.steps = 0.3, 1000
    assert [step.model.ramp(at) for at in (0, 99, 199, 299, 999)] == pytest.approx(
        [0, 0, 0.5, 1, 1]
    )


def test_ibirm():
    step = Step("IBIRM", 3, penalty_weight=7, bottleneck_weight=2, warmup=0)
    variance = sum(features.var(0, correction=0).mean() for features in step.features) / 3
    assert_close(step.loss(), step.risks.mean() + 7 * step.irm() + 2 * variance)


def test_vrex():
    step = Step("VREx", penalty_weight=7, warmup=0)
    mean = step.risks.mean()
    assert_close(step.loss(), mean + 7 * sum((r - mean) ** 2 for r in step.risks) / 3)


def test_eqrm():
    step = Step("EQRM", tail=0.01, warmup=0)
    quantile = norm(step.risks.mean().item(), step.risks.std().item()).ppf(0.99)
    assert step.loss().item() == pytest.approx(quantile)


def test_group_dro():
    step, q = Step("GroupDRO", step_size=0.5), torch.ones(3).double()
    for _ in range(3):
        q = q * torch.exp(0.5 * step.risks.detach())
        assert_close(step.loss(), (q / q.sum()) @ step.risks)


def test_coral():
    step = Step("CORAL", penalty_weight=3, warmup=0)
    assert_close(step.loss(), step.risks.mean() + 3 * F.coral(torch.stack(step.features)))


def test_mmd():
    step = Step("MMD", penalty_weight=3, warmup=0)
    distances = [F.mmd(a, b) for a, b in itertools.combinations(step.features, 2)]
    assert_close(step.loss(), step.risks.mean() + 3 * sum(distances) / 3)


def test_dann_reverses_the_gradient_for_the_features_only():
    step = Step("DANN", penalty_weight=3, warmup=0)
    guesses = step.model.adversary(torch.cat(step.features))
    confusion = risk(guesses, torch.arange(3).repeat_interleave(32))
    step.loss().backward()
    players = (
        (step.model.network, step.risks.mean() - 3 * confusion),
        (step.model.adversary, confusion),
    )
    for player, aim in players:
        weights = list(player.parameters())
        assert_close(
            [w.grad for w in weights], torch.autograd.grad(aim, weights, retain_graph=True)
        )


def test_mixup_equals_training_on_blended_labels():
    step = Step("Mixup", 3, alpha=2.0)
    share, soft = step.model.share(), [torch.eye(3).double()[y] for y in step.y]
    blend = [[share * v[e] + (1 - share) * v[e - 1] for e in range(3)] for v in (step.x, soft)]
    outputs = step.model.network(torch.cat(blend[0]))
    assert 0.01 < share < 0.99
    assert_close(step.loss(), torch.nn.functional.cross_entropy(outputs, torch.cat(blend[1])))


def test_fishr():
    step = Step("Fishr", 2, penalty_weight=7, smoothing=0.75, warmup=0)
    v = [
        F.gradient_variances(*env) for env in zip(step.features, step.outputs, step.y, strict=True)
    ]
    penalty = sum((own - sum(v) / 3).square().mean() for own in v) / 3
    for filled in (0.25, 0.25 + 0.75 * 0.25):
        assert_close(step.loss(), step.risks.mean() + 7 * filled**2 * penalty)


@pytest.mark.parametrize(
    ("key", "classes", "measure"),
    [("TCRI-2021", 0, "covariance"), ("TCRI-2021", 0, "hsic"), ("TCRI-2024", 2, "hsic")],
)
def test_tcri_as_published(key, classes, measure):
    step = Step(key, classes, measure=measure, penalty_weight=7, specific_weight=2, warmup=0)
    heads, total = step.model.env_heads, step.risks.sum()
    for env, (x, y, general) in enumerate(zip(step.x, step.y, step.features, strict=True)):
        specific = step.model.specific.features(x)
        read = torch.cat([general, specific], 1) if key == "TCRI-2024" else specific
        total = total + 2 * risk(read @ heads.weight[env] + heads.bias.view(3, -1)[env], y)
        if classes:
            k, m = rbf(general), rbf(specific)
            penalty = sum(slow_hsic(k[y == c][:, y == c], m[y == c][:, y == c]) for c in (0, 1)) / 2
        else:
            design = torch.stack([y, y**0], 1)
            a, b = (v - design @ torch.linalg.pinv(design) @ v for v in (general, specific))
            penalty = slow_hsic(rbf(a), rbf(b)) if measure == "hsic" else (a.T @ b / 32).abs().sum()
        total = total + 7 * penalty
    assert_close(step.loss(), total / 3)


@pytest.mark.parametrize(("schedule", "classes"), [("split", 0), ("joint", 0), ("joint", 3)])
def test_tcri_by_default(schedule, classes):
    options = {"schedule": schedule, "penalty_weight": 7, "specific_weight": 2, "warmup": 0}
    step = Step("TCRI", classes, **options)
    model, total = step.model, step.risks.sum()
    model.steps = 100
    for x, y, general in zip(step.x, step.y, step.outputs, strict=True):
        specific = model.specific(x)
        total = total + 2 * risk(specific, y) + risk(model.rival(x), y)
        if classes:
            design, true = torch.eye(3).double()[y], y[:, None]
            scores = [torch.softmax(f, 1).gather(1, true).logit() for f in (general, specific)]
        else:
            z = ((y - y.mean()) / y.std(correction=0))[:, None]
            design = torch.cat([z**0, z, torch.tanh(2 * (z - torch.linspace(-2, 2, 7)))], 1)
            scores = [general, specific]
        left = torch.cat([v - design @ torch.linalg.pinv(design) @ v for v in scores], 1)
        total = total + 7 * torch.corrcoef(left.T)[0, 1] ** 2
    assert_close(step.loss(), total / 3, rtol=1e-4, atol=0)
