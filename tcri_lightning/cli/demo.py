"""`tcri demo`."""

import argparse
import tempfile
from pathlib import Path

import torch

from tcri_lightning.api.config.lightning_cli import TcriCLI
from tcri_lightning.api.training import train
from tcri_lightning.cli import COMMANDS
from tcri_lightning.cli.console import show_table
from tcri_lightning.experiments.wording import figure
from tcri_lightning.runs import load
from tcri_lightning.runs.baseline import baseline
from tcri_lightning.runs.folder import RunFolder


def main(arguments: list[str]) -> None:
    """Run the three chain presets, and print their errors and weights side by side."""
    parser = argparse.ArgumentParser("tcri demo", description=COMMANDS["demo"])
    parser.add_argument("--run", help="A folder in which to keep the three runs.")
    options = parser.parse_args(arguments)
    print("A cause sets the target, and the target sets an effect, whose noise grows in testing.")
    rows = [["method", "validation MSE", "mean test MSE", "worst test MSE", "over ERM's"]]
    rows[0] += ["weight on cause", "on effect"]
    worst: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("ERM", "IRM", "TCRI"):
            folder = RunFolder(Path(options.run or scratch) / name)
            cli = TcriCLI(["--config", f"chain_{name.lower()}"])
            train(cli.job(), folder)
            model = load(folder.path)
            cli.new_trainer(folder.path, []).test(model, cli.datamodule, verbose=False)
            folder.update_results(
                model, baseline(cli.datamodule, "test"), test=model.scores["test"]
            )
            with torch.no_grad():
                at = model(torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]]))
            val, test = model.scores["val"]["mse"], model.scores["test"]["mse"]
            assert test["worst"] is not None
            worst[name] = test["worst"]
            errors = map(figure, (val["mean"], test["mean"], test["worst"]))
            weights = (f"{weight:.2f}" for weight in at[1:] - at[0])
            rows.append([name, *errors, f"{worst[name] / worst['ERM']:.3f}", *weights])
    show_table("Trained on 2 environments, tested on 100 others", rows)
    print("\nThe causal predictor has the weights 1 and 0, and an MSE of 1 everywhere.")
    print("IRM has an oracle's settings, picked by test error on other seeds. TCRI has defaults.")
