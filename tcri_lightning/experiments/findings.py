"""What a comparison's figures mean, in sentences."""

from itertools import combinations
from typing import Any

from tcri_lightning.errors import listing
from tcri_lightning.experiments.references import CONSTANT
from tcri_lightning.experiments.wording import metric_text

FAR_AHEAD = 4
"""Standard errors that only the doubt about a few seeds' spread can outweigh."""


def conclusion(methods: dict[str, Any], split: str) -> str:
    """How the methods stand against ERM."""
    if split == "val":
        return (
            "No environment was held out. These are validation scores, which favour spurious "
            "features and do not show how a method does in a new environment."
        )
    if "ERM" not in methods or len(methods) == 1:
        return "ERM was not compared with another method."
    better = {
        kind: [name for name, found in methods.items() if kind in found.get("beats_erm", [])]
        for kind in ("worst", "mean")
    }
    where = {"worst": "in the worst environment", "mean": "on average"}
    said = [f"{where[kind]}: {listing(names, 99)}" for kind, names in better.items() if names]
    ahead = [
        name
        for name, found in methods.items()
        if any(g["value"] > FAR_AHEAD * g["error"] for g in found.get("gain_over_erm", {}).values())
    ]
    if ahead and not said:
        return (
            f"Ahead of ERM, but on too few seeds to rule out noise: {listing(ahead, 99)}. Run the "
            "comparison again with more seeds."
        )
    if not said:
        return (
            "Nothing beats ERM beyond noise among the methods, on average or in the worst "
            "environment."
        )
    return f"Better than ERM beyond noise {'; '.join(said)}."


def standing(method: str, references: dict[str, Any], metric: str) -> str:
    """How the picked method stands against the references."""
    phrases = {"behind": "better than", "level": "within noise of", "ahead": "worse than"}
    said = []
    for place, phrase in phrases.items():
        if names := [name for name, found in references.items() if found.get("stands") == place]:
            said.append(f"{phrase} {_joined(names)}")
    if not said:
        return ""
    text = f"Against the references, by mean {metric}, {method} is {'; '.join(said)}."
    if references.get(CONSTANT, {}).get("stands") in ("level", "ahead"):
        text += " These rows do not show that it has learned anything of use."
    return text


def _joined(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _values(found: dict[str, Any], metric: str) -> list[float]:
    return [found["metrics"][metric][kind]["value"] for kind in ("mean", "worst")]


def _same(first: list[float], second: list[float]) -> bool:
    return all(abs(a - b) <= 1e-9 * abs(a) for a, b in zip(first, second, strict=True))


def identical_rows(entries: dict[str, Any], metric: str, pooled: set[str]) -> list[str]:
    """Why rows of the main table are the same.

    Args:
        entries: The methods' and the references' scores.
        metric: The table's.
        pooled: The methods that found nothing to drop, and so predicted as ERM does.
    """
    notes, explained = [], set()
    for first, second in combinations(sorted(entries, key=lambda name: name != CONSTANT), 2):
        a, b = entries[first], entries[second]
        cells = [[estimate["value"] for estimate in found["envs"].values()] for found in (a, b)]
        if second in explained or a["envs"].keys() != b["envs"].keys() or not _same(*cells):
            continue
        explained.add(second)
        shared = a["metrics"].keys() & b["metrics"].keys()
        if first == CONSTANT:
            reason = f"by this metric, {second} does no more than one answer for every row"
        elif not all(_same(_values(a, name), _values(b, name)) for name in shared):
            reason = (
                f"their predictions differ too little for {metric_text(metric)} to show. Other "
                "metrics tell them apart"
            )
        elif fallen := pooled & {first, second}:
            reason = (
                f"{listing(sorted(fallen))} found nothing that is safer to leave out, so it "
                "predicts with a network that reads everything, trained as ERM's is"
            )
        else:
            reason = (
                "they start from the same weights and see the same batches, and their objectives "
                "made no measurable difference up to the step that was kept"
            )
        notes.append(f"{first} and {second} have identical rows: {reason}.")
    return notes


def invariance(gap: dict[str, float] | None) -> str:
    """What any method's invariance gap says."""
    if gap is None:
        return "With one training environment, whether the pick is invariant cannot be tested."
    figures = f"Its invariance gap is {gap['value']:.2g}, and noise reaches {gap['noise']:.2g}."
    if gap["value"] > gap["noise"]:
        return (
            "The pick is not invariant: its predictions relate to the target differently in each "
            f"training environment, so expect its error to change in a new one. {figures}"
        )
    return (
        "The validation rows show no difference between training environments in how the pick's "
        f"predictions relate to the target. {figures} Few rows or a weak model also pass this test."
    )
