"""Our penalties over DomainBed's, on the same network and tensors.

A penalty is what a weight of 1 adds to a weight of 0. For its gradient in the network's weights,
the table has the ratio of the norms and the cosine. Fishr needs backpack-for-pytorch.
"""

import argparse
import copy
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from tcri_lightning.datamodules import FromDatasets
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from benchmarks import harness
from benchmarks.speed import peer
from tcri_lightning import algorithms, functional

INPUTS, ROWS, CLASSES, RATE = 8, 64, 3, 0.1
Options = dict[str, Any]
Batches = list[tuple[Tensor, Tensor]]


class Case(NamedTuple):
    """A method's option that we vary, and DomainBed's.

    Attributes:
        ours: The option, and its values without and with the penalty.
        theirs: The same for DomainBed.
        report: Where its `update` gives the penalty, or a loss that includes it.
        term: The name under which we record the penalty. Without one, losses are compared.
        envs: Where it pairs environments at random, there are only two.
        steps: How often both see the batch, so that moving averages fill.
    """

    ours: tuple[str, float, float]
    theirs: tuple[str, float, float]
    report: str | None = "penalty"
    term: str | None = "penalty"
    envs: int = 3
    steps: int = 1


WEIGHT = ("penalty_weight", 0, 1)
CASES = {
    "IRM": Case(WEIGHT, ("irm_lambda", 0, 1)),
    "IBIRM": Case(("bottleneck_weight", 0, 1), ("ib_lambda", 0, 1), "IB_penalty", "bottleneck"),
    "VREx": Case(WEIGHT, ("vrex_lambda", 0, 1)),
    "EQRM": Case(("tail", 0.5, 0.25), ("eqrm_burnin_iters", 1, 0), "loss", None),
    "RDM": Case(WEIGHT, ("rdm_lambda", 0, 1), "matching_penalty"),
    "GroupDRO": Case(("step_size", 0, 1), ("groupdro_eta", 0, 1), "loss", None),
    "Fishr": Case(WEIGHT, ("lambda", 0, 1), steps=200),
    "IGA": Case(WEIGHT, ("penalty", 0, 1)),
    "Fish": Case(("inner_rate", 0, 1), ("lr", 1e-8, RATE), None),
    "MLDG": Case(("inner_rate", 0, 1), ("lr", 1e-8, RATE), None, envs=2),
    "ANDMask": Case(("agreement", 0, 1), ("tau", 0, 1), None),
    "CORAL": Case(WEIGHT, ("mmd_gamma", 0, 1)),
    "MMD": Case(WEIGHT, ("mmd_gamma", 0, 1)),
    "DANN": Case(WEIGHT, ("lambda", 0, 1), "gen_loss"),
    "CDANN": Case(WEIGHT, ("lambda", 0, 1), "gen_loss"),
    "Mixup": Case(("alpha", 0, 2), ("mixup_alpha", 0, 2), "loss", None, envs=2),
    "SD": Case(WEIGHT, ("sd_reg", 0, 1)),
}
SETTINGS: Options = {
    **dict.fromkeys(["lr", "lr_g", "lr_d", "rdm_lr", "eqrm_lr"], RATE),
    **{"irm_lambda": 0, "ema": 0.95, "eqrm_quantile": 0.75, "meta_lr": 1 / 3, "mldg_beta": 1},
}


class _Settings(dict[str, Any]):
    """DomainBed's other settings, such as decay and annealing, are zero."""

    def __missing__(self, key: str) -> int:
        return 0


def _batches(envs: int) -> Batches:
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(ROWS) % CLASSES
    x = torch.randn(envs, ROWS, INPUTS, generator=generator)
    return [((1 + env) * x[env] + (env + 1) * y[:, None] / 2, y) for env in range(envs)]


def _embeddings(width: int) -> Tensor:
    return torch.eye(CLASSES, width)


def _ours(name: str, case: Case, value: float, batches: Batches) -> tuple[Any, float, Tensor]:
    """The model, and its penalty or loss and its gradient."""
    kind = getattr(algorithms, name)
    options: Options = {"backbone": "mlp", "backbone_args": {"width": 16}, "standardize": False}
    options |= {"warmup": 0} if issubclass(kind, algorithms.PenalizedAlgorithm) else {}
    options |= {"penalty_weight": 0} if name == "IBIRM" else {}
    model = kind(lr=RATE, **options | {case.ours[0]: value})
    data = FromDatasets({str(env): batch for env, batch in enumerate(batches)})
    model.build(data.spec, data.train_sample(ROWS))
    if name == "CDANN":
        weight, width = model.adversary[0].weight.data, model.feature_width
        weight[:, width:] = weight[:, :width] @ _embeddings(width).T
    model.step_envs = data.spec["train_envs"]
    inputs, y = [x for x, _ in batches], torch.stack([y for _, y in batches])
    with patch.object(model, "record") as record:
        for _ in range(case.steps):
            loss = model.run_step(inputs, y)[0]
    terms = dict(call.args for call in record.call_args_list)
    gradient = parameters_to_vector(torch.autograd.grad(loss, list(model.network.parameters())))
    return model, float(terms.get(case.term, loss).detach()), gradient


def _adversary(model: Any, theirs: Any) -> None:
    """Fit their copy of our adversary. They add a class's embedding; we append an indicator."""
    first, width = theirs.discriminator[0], model.feature_width
    first.weight = nn.Parameter(first.weight.detach()[:, :width])
    if theirs.conditional:
        theirs.class_embeddings.weight.data = _embeddings(width)


def _theirs(
    module: ModuleType, name: str, case: Case, value: float, model: Any, batches: Batches
) -> tuple[float, Tensor]:
    """What `update` reports, and the gradient that it followed. Adam is replaced by plain steps."""
    settings = _Settings(SETTINGS | {case.theirs[0]: value})
    trunks: list[nn.Module] = []
    heads: list[nn.Module] = []

    def trunk(*_: Any) -> nn.Module:
        trunks.append(copy.deepcopy(model.network.backbone))
        trunks[-1].n_outputs = model.feature_width
        return trunks[-1]

    def head(*_: Any) -> nn.Module:
        heads.append(copy.deepcopy(model.network.head))
        return heads[-1]

    replaced: list[tuple[Any, str, Any]] = [
        (module.networks, "Featurizer", trunk),
        (module.networks, "Classifier", head),
        (module.networks, "MLP", lambda *_: copy.deepcopy(model.adversary)),
        (torch.optim, "Adam", lambda weights, lr, **_: torch.optim.SGD(weights, lr)),
        (torch.Tensor, "cuda", lambda tensor: tensor),
        # DomainBed pins BackPACK 1.3, and the hooks of later releases miss its backward pass.
        (nn.Module, "register_full_backward_hook", nn.Module.register_backward_hook),
        (module, "split_meta_train_test", lambda envs, _: [envs[::-1]]),
        (module.np.random, "beta", lambda *_: model.share()),
    ]
    if name == "Fish":
        batches = [batches[env] for env in model.order(len(batches))]
    with ExitStack() as stack:
        for owner, attribute, new in replaced:
            stack.enter_context(patch.object(owner, attribute, new))
        kind = getattr(module, "IB_IRM" if name == "IBIRM" else name)
        theirs = kind((INPUTS,), CLASSES, len(batches), settings)
        if "DANN" in name:
            _adversary(model, theirs)
        weights = [*trunks[0].parameters(), *heads[0].parameters()]
        start = parameters_to_vector(weights).detach()
        for _ in range(case.steps):
            nn.utils.vector_to_parameters(start.clone(), weights)
            reported = theirs.update(batches)
    moved = start - parameters_to_vector(weights).detach()
    return reported.get(case.report, 0.0), moved / settings["lr"]


def _row(name: str, ratio: float | None, ours: Tensor, theirs: Tensor) -> None:
    cells = [ratio, ours.norm() / theirs.norm(), torch.cosine_similarity(ours, theirs, 0, 1e-30)]
    print(harness.row(name, *("" if value is None else f"{value:.4g}" for value in cells)))


def compare(module: ModuleType, name: str, case: Case) -> None:
    """Print one method's row."""
    batches, ours, theirs = _batches(case.envs), [], []
    for mine, other in zip(case.ours[1:], case.theirs[1:], strict=True):
        model, value, gradient = _ours(name, case, mine, batches)
        ours.append((value, gradient))
        theirs.append(_theirs(module, name, case, other, model, batches))
    ratio = None
    if case.report:
        mine = ours[1][0] - (0 if case.term else ours[0][0])
        ratio = mine / (theirs[1][0] - (theirs[0][0] if case.report.endswith("loss") else 0))
    _row(name, ratio, ours[1][1] - ours[0][1], theirs[1][1] - theirs[0][1])


def compare_tcri(module: ModuleType, rows: int) -> None:
    """Print the row of `paper2024`'s penalty, against its authors'."""
    generator = torch.Generator().manual_seed(0)
    y, (a, noise) = torch.arange(rows) % 2, torch.randn(2, rows, INPUTS, generator=generator)
    both = torch.stack([a + 2 * y[:, None], a + noise]).requires_grad_()
    ours = functional.class_hsic(both[0], both[1], y)
    theirs = module.TCRI_HSIC.tcri(both[0], both[1], y)
    gradients = (torch.autograd.grad(value, both)[0].flatten() for value in (ours, theirs))
    _row(f"TCRI, {rows} rows", (ours / theirs).item(), *gradients)


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="Of github.com/facebookresearch/DomainBed.")
    parser.add_argument("--tcri", type=Path, help="Of github.com/olawalesalaudeen/tcri.")
    options = parser.parse_args()
    for checkout in filter(None, (options.checkout, options.tcri)):
        if not any(checkout.glob("**/domainbed/algorithms.py")):
            parser.error(f"{checkout} holds no domainbed/algorithms.py.")
    torch.set_default_dtype(torch.float64)
    module = peer(options.checkout)[0]
    print(harness.heading("Method", "Penalty", "Gradient's norm", "Cosine"))
    for name, case in CASES.items():
        if name == "Fishr" and module.backpack is None:
            print(harness.row(name, "needs backpack-for-pytorch", "", ""))
        else:
            compare(module, name, case)
    for rows in (8, 32, 64, 256, 1024) if options.tcri else ():
        compare_tcri(peer(options.tcri)[0], rows)


if __name__ == "__main__":
    main()
