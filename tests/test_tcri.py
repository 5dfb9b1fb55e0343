"""What was learned, and what the verdict says of it."""

import sys

import pytest
import torch
from helpers import ROOT, fit, linear_weights, method, outputs_of, sites, trainer
from lightning.pytorch import Callback, seed_everything

from tcri_lightning import ERM, IRM, TCRI, CausalChain, ColoredMNIST, FromDatasets, Table
from tcri_lightning.algorithms.tcri.heads import VoteTable
from tcri_lightning.algorithms.tcri.joint import Joint
from tcri_lightning.algorithms.tcri.staged import Staged
from tcri_lightning.core.tasks import task_like
from tcri_lightning.errors import UserError
from tcri_lightning.shift.separation import entangled

sys.path.append(str(ROOT))
from benchmarks import chains, holdout


def chain(**options):
    return CausalChain(batch_size=512, test_count=10, **options)


def worst(model):
    return model.scores["test"]["mse"]["worst"]


def test_erm_learns_the_closed_form_weights():
    v = (1.15**2 + 2.35**2) / 2
    expected = torch.linalg.solve(torch.tensor([[v, v], [v, 2 * v + 1]]), torch.tensor([v, v + 1]))
    assert linear_weights(fit(ERM(backbone="linear"), chain(), 400)) == pytest.approx(
        expected, abs=0.03
    )


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_tcri_learns_the_causal_weights(precision):
    erm, tcri = (
        fit(kind(backbone="linear"), chain(), 400, precision=precision) for kind in (ERM, TCRI)
    )
    assert linear_weights(tcri) == pytest.approx([1, 0], abs=0.03)
    assert worst(tcri) <= 0.07 * worst(erm)
    assert tcri.scores["test"]["mse"]["mean"] <= 0.16 * erm.scores["test"]["mse"]["mean"]
    verdict = tcri.outcome["verdict"]
    assert verdict["environments_differ"] and verdict["separated"] and verdict["invariant"]
    assert (
        verdict["reliance"]["general"]["cause1"] > 0.99 < verdict["reliance"]["specific"]["effect1"]
    )


@pytest.mark.parametrize(
    "settings", [{}, {"penalty_weight": 1e4, "estimator": "squared"}], ids=["defaults", "oracle"]
)
def test_irm_moves_toward_the_cause(settings):
    assert linear_weights(fit(IRM(**settings, backbone="linear"), chain(), 1500))[1] < 0.12


@pytest.mark.parametrize("seed", [0, 1])
def test_the_joint_schedule_separates_and_orients(seed):
    seed_everything(seed, verbose=False)
    model = fit(TCRI(schedule="joint", backbone="linear"), chain(), 1000)
    assert linear_weights(model) == pytest.approx([1, 0], abs=0.06)


def from_csv(frame, kind, steps, **options):
    frame.drop(columns="causal").to_csv("chain.csv", index=False)
    held = [name for name in frame.env.unique() if name.startswith("test")]
    return fit(kind(**options), Table("chain.csv", "y", "env", test_envs=held), steps)


def causal_error(frame):
    return ((frame.y - frame.causal) ** 2).groupby(frame.env).mean().filter(like="test").max()


@pytest.mark.parametrize("seed", [113, 118])
def test_a_sites_offset_in_the_target_costs_no_cause(seed):
    frame = chains.uneven_sites(seed)
    erm, tcri = (from_csv(frame, kind, 200, backbone="linear") for kind in (ERM, TCRI))
    assert worst(tcri) <= 1.02 * worst(erm)


def test_a_sites_prevalence_and_label_noise_cost_no_cause():
    seed_everything(110, verbose=False)
    assert "division" not in from_csv(chains.uneven_classes(110), TCRI, 20).outcome


def test_a_mixed_effect_of_a_class_is_dropped():
    frame = chains.flipping_classes(101)
    model = from_csv(frame, TCRI, 200, backbone="linear")
    assert model.outcome["division"]["of"] == "directions"
    causal = (frame.y == frame.causal).groupby(frame.env).mean().filter(like="test").min()
    assert model.scores["test"]["accuracy"]["worst"] >= causal - 0.05


def test_the_hour_is_no_effect_of_bike_rentals(shared):
    seed_everything(101, verbose=False)
    data = holdout.SOURCES["bike"](shared / "bike_hour.csv", test_envs=["4"])
    assert "division" not in fit(TCRI(), data, 20).outcome


def test_inputs_can_be_entangled_with_a_score_that_their_sum_is_not():
    cause, error, first, second = torch.randn(4, 4000, dtype=torch.float64)
    y = cause + error
    env = torch.arange(4000) % 2

    def explain(inputs):
        return entangled(cause[:, None], inputs, y, env, task_like(y[:, None], y), slack=0.05)

    inputs = torch.stack([y + first + cause, y + second - cause], 1)
    assert explain(inputs)
    assert not explain(inputs.sum(1, keepdim=True))
    assert not explain(torch.stack([y + first, y + second], 1))


@pytest.mark.parametrize(
    ("case", "kept"), [("chain", "general"), ("incomplete", "pooled"), ("offset", "pooled")]
)
def test_jointly_trained_branches_must_fit_a_chain(case, kept):
    cause, second, error, noise = torch.randn(4, 6000, dtype=torch.float64)
    env = torch.arange(6000) % 2
    if case == "offset":
        y = cause + second + env + 0.5 * error
        outputs = {"general": cause + env, "specific": second, "pooled": cause + second}
    else:
        y = cause + error
        effect = y + (0.3 + env) * noise
        specific = effect if case == "chain" else second
        outputs = {"general": cause, "specific": specific, "pooled": (cause + effect) / 2}
    rows = {name: outputs_of(values[:, None], y, env) for name, values in outputs.items()}
    assert Staged(None).choose(rows, orient=False) == "general"
    assert Joint(None).choose(rows, orient=False) == kept


def test_a_branch_that_predicts_the_opposite_is_never_kept():
    cause, error, noise = torch.randn(3, 6000, dtype=torch.float64)
    env, y = torch.arange(6000) % 2, cause + error
    effect = y + (0.3 + env) * noise
    outputs = {"general": -cause, "specific": effect, "pooled": (cause + effect) / 2}
    rows = {name: outputs_of(values[:, None], y, env) for name, values in outputs.items()}
    assert Staged(None).choose(rows, orient=False) == "pooled"


@pytest.mark.parametrize("seed", range(4))
def test_scalar_chains_in_any_units(seed):
    frame = chains.scalar(seed)
    assert worst(from_csv(frame, TCRI, 300, backbone="linear")) <= 2 * causal_error(frame)


@pytest.mark.parametrize("case", [chains.paper, chains.nonlinear])
def test_the_default_backbone_finds_the_cause(case):
    frame = case(0)
    assert worst(from_csv(frame, TCRI, 400)) <= 1.5 * causal_error(frame)


@pytest.mark.parametrize("case", [chains.identical, chains.identical_classes, chains.uneven_sites])
def test_no_harm_where_nothing_spurious_shifts(case):
    frame = case(0, 2000)
    if case is chains.uneven_sites:
        # Its offsets are random, and could be too alike to show.
        frame.loc[frame.env == "train0", "y"] += 1
    erm, tcri = (from_csv(frame, kind, 200, backbone="linear") for kind in (ERM, TCRI))
    metric = "nll" if case is chains.identical_classes else "mse"
    assert tcri.scores["test"][metric]["worst"] <= 1.02 * erm.scores["test"][metric]["worst"]
    assert tcri.outcome["verdict"]["predictor"] == "pooled"
    assert tcri.verdict.environments_differ == (case is chains.uneven_sites)


def test_a_shift_in_prevalence_is_called_not_invariant():
    def site(share):
        y = (torch.rand(3000) < share).long()
        return torch.randn(3000, 2) + y[:, None], y

    model = fit(TCRI(backbone="linear"), FromDatasets({"a": site(0.3), "b": site(0.9)}), 150)
    verdict = model.outcome["verdict"]
    assert verdict["environments_differ"] and not verdict["invariant"]
    assert model.scores["val"]["auroc"]["worst"] > 0.78


def test_colored_mnist_is_read_by_shape(shared):
    model = fit(TCRI(backbone="mlp"), ColoredMNIST(str(shared)), 600)
    assert model.scores["test"]["accuracy"]["worst"] >= 0.66
    assert model.outcome["verdict"]["predictor"] == "general"


def test_staging_trains_one_branch_at_a_time():
    seen = []

    class Spy(Callback):
        def on_train_batch_start(self, trainer, model, *args):
            seen.append([next(net.parameters()).clone() for net in (model.network, model.specific)])

    trainer(8, callbacks=[Spy()]).fit(method("TCRI-staged"), sites(2))
    moved = [
        [not torch.equal(a, b) for a, b in zip(*seen[at : at + 2], strict=True)] for at in range(7)
    ]
    assert moved == [[False, True]] * 4 + [[True, False]] * 3


def test_the_vote_table_counts_votes_by_class_and_environment():
    y, env = torch.arange(40_000) % 2, torch.arange(40_000) // 20_000
    table = VoteTable(2, 2)
    table.fit(y ^ (torch.rand(40_000) < 0.1 * (1 + env)), y, env)
    found = table(torch.tensor([[1], [1]]), torch.arange(2)).exp().flatten()
    assert found == pytest.approx([0.1, 0.9, 0.2, 0.8], abs=0.015)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "joint", "stage_steps": 5}, "needs schedule staged"),
        ({"schedule": "staged", "share_trunk": True}, "needs schedule joint"),
        ({"schedule": "staged", "heads": "both"}, "need schedule joint"),
        ({"penalty_weight": -1}, "negative"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        TCRI(**options)
