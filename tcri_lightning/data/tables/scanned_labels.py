"""`read_labelled` for a table that is read a chunk at a time."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tcri_lightning.core.spec import Spec
from tcri_lightning.core.tasks import task_of
from tcri_lightning.data.tables import cells, labelled, scanning
from tcri_lightning.data.tables.labelled import Known, TaskName
from tcri_lightning.data.tables.scanning import Names, Scan
from tcri_lightning.data.tables.sheet import Array, Sheet
from tcri_lightning.errors import listing, require

TrainingNames = Callable[[list[str]], list[str]]


class ScannedLabels(NamedTuple):
    """The rows that have a target. The other fields are those of `Labelled`."""

    scan: Scan
    env: Array
    names: list[str]
    y: Array
    labels: list[Any] | None
    targets: list[labelled.Target]


def scan_labelled(
    scan: Scan,
    header: Sheet,
    targets: list[str],
    env: str | None,
    task: TaskName | None,
    trained: Spec | None,
    training_names: TrainingNames,
    notes: list[str],
) -> ScannedLabels:
    """Find every row's environment and targets. `header` has a row of each file.

    How to read the targets is decided on a sample of the training environments' rows.
    """
    scan, codes, names = _environments(scan, header, targets, env, notes)
    training = labelled.marked(codes, names, training_names(names))
    if trained:
        known, regression = labelled.known_targets(trained), task_of(trained).regression
    else:
        known, regression = _decide(scan, targets, task, np.flatnonzero(training))
    numbers = np.empty((len(scan) if regression else 0, len(targets)))
    classes = [] if regression else [Names(target, len(scan)) for target in targets]
    kept, counts = np.zeros(len(scan), dtype=bool), Counter[str]()
    written: dict[str, dict[str, None]] = {target: {} for target in targets}
    for positions, _, sheet in scan.sheets(targets, "Reading targets"):
        for target, own in zip(targets, known, strict=True):
            coded = labelled.coded_targets(sheet, target, positions[:0], own)[0]
            counts[target] += int(coded.sum())
            written[target] |= dict.fromkeys(cells.labels(sheet[target][coded].drop_duplicates()))
            sheet, positions = sheet.without(coded), positions[~coded]
        kept[positions] = True
        for at, target in enumerate(targets if len(positions) else ()):
            if regression:
                numbers[positions, at] = labelled.numbers(sheet, target, known[at].read).numpy()
            else:
                classes[at].add(positions, *cells.distinct_labels(sheet[target]))
    require(kept.any(), labelled.none_labelled(targets))
    for target, count in (+counts).items():
        notes.append(labelled.dropped_note(count, target, listing(written[target], 5)))
    if not kept.all():
        scan, codes, training = scan.without(np.flatnonzero(~kept)), codes[kept], training[kept]
        if env is not None:
            left = np.bincount(codes, minlength=len(names)) > 0
            codes = (left.cumsum(dtype=codes.dtype) - 1)[codes]
            names = [name for name, has in zip(names, left, strict=True) if has]
    labels: list[Any] | None = None
    if regression:
        y = numbers[kept]
    else:
        spelled = [_spelled(each, kept, training) for each in classes]
        y, labels = np.stack([own for own, _ in spelled], 1), [own for _, own in spelled]
    if len(targets) == 1:
        y, labels = y[:, 0], labels and labels[0]
    return ScannedLabels(scan, codes, names, y, labels, [own.read for own in known])


def _spelled(classes: Names, kept: Array, training: Array) -> tuple[Array, list[Any]]:
    codes, names = classes.sorted()
    return labelled.spell_classes(codes[kept], names, training)


def _environments(
    scan: Scan, header: Sheet, targets: list[str], env: str | None, notes: list[str]
) -> tuple[Scan, Array, list[str]]:
    """The rows in which no target is empty, and their environments."""
    found, counts, examples = Names(env, len(scan)), Counter[str](), dict[str, int]()
    files = labelled.environments(header, None)[1]
    for positions, file, sheet in scan.sheets(
        [*targets, env or targets[0]], "Reading environments"
    ):
        for target in targets:
            empty = np.asarray(sheet[target].isna())
            counts[target] += int(empty.sum())
            sheet, positions = sheet.without(empty), positions[~empty]
        if env is None:
            found.add(positions, sheet.file, [files[file]])
        elif len(positions):
            codes, names = labelled.environments(sheet, env)
            found.add(positions, codes, names)
            example = np.empty(len(names), dtype=np.int64)
            example[codes] = positions
            examples = dict(zip(names, example.tolist(), strict=True)) | examples
    codes, names = found.sorted()
    require(codes.max() >= 0, labelled.none_labelled(targets))
    notes += [labelled.dropped_note(count, target) for target, count in (+counts).items()]
    if env is None:
        codes = np.array([*map(files.index, names), -1], dtype=codes.dtype)[codes]
        names = files
    else:
        # Two spellings of one name may never have met in a chunk.
        labelled.environments(scan.take([env], np.sort(list(examples.values()))), env)
    return scan.without(np.flatnonzero(codes < 0)), codes[codes >= 0], names


def _decide(
    scan: Scan, targets: list[str], task: TaskName | None, training: Array
) -> tuple[list[Known], bool]:
    """How to read each target, and whether they are numbers."""
    sheet = scan.sample(targets, scanning.draw(training, scanning.SAMPLE), training)[1]
    sample = labelled.read_labelled(sheet, targets, None, task, None, list, [])
    classes: list[Any] = [[]] * len(targets)
    if sample.labels is not None:
        classes = sample.labels if len(targets) > 1 else [sample.labels]
    return list(map(Known, sample.targets, classes)), sample.labels is None
