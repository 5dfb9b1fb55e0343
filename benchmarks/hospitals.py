"""Heart disease with each hospital held out: mean AUROC beside logistic regression's.

It is measured on all training rows, and with the training hospitals' positives thinned.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tcri_lightning.datamodules import Table

from benchmarks import harness
from tcri_lightning.algorithms import ERM, TCRI


def areas(path: Path, held: str, share: float | None, seed: int) -> list[float]:
    """The AUROC of logistic regression, ERM and TCRI in one hospital."""
    frame = pd.read_csv(path, na_values="?")
    if share:
        train, ill = frame.hospital != held, frame.disease == "yes"
        kept = round(share / (1 - share) * (train & ~ill).sum())
        frame = frame.drop(frame[train & ill].sample(frac=1, random_state=seed).index[kept:])
    x, test = pd.get_dummies(frame.drop(columns=["disease", "hospital"])), frame.hospital == held
    line = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression())
    scores = line.fit(x[~test], frame.disease[~test]).decision_function(x[test])
    data = partial(Table, frame, "disease", "hospital", test_envs=[held])
    ours = [harness.run(model, data, seed).test("auroc") for model in (ERM, TCRI)]
    return [roc_auc_score(frame.disease[test], scores), *ours]


def main() -> None:
    """Print the means over hospitals and seeds."""
    parser = harness.parser(__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--share", type=float, default=0.05, help="Of positives, once thinned.")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + (options.seeds or 5))
    names = pd.read_csv(options.path).hospital.unique()
    for title, share in (("all rows", None), ("thinned", options.share)):
        jobs = [(options.path, held, share, seed) for held in names for seed in seeds]
        means = np.mean(harness.each(areas, jobs, options.workers), 0)
        print("{}: logistic {:.3f}, ERM {:.3f}, TCRI {:.3f}".format(title, *means), flush=True)


if __name__ == "__main__":
    main()
