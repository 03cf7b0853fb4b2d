"""Finding the images of a results file among the files that `predict` was given."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from softer_iou.data.loading import DatasetFolder
from softer_iou.data.splits import plain_split
from softer_iou.errors import UserError
from softer_iou.evaluation.locate import Known, locate, split_of
from softer_iou.evaluation.placement import place_results
from softer_iou.evaluation.results import Results


def locate_files(results: Results, files: Sequence[Path], data: str = "") -> set[tuple[int, Path]]:
    """Each of the results' images that is among `files`, as its index and that file.

    A file name decides. An id is a file's stem or, if the dataset at `data` holds every file, its id there.

    Raises:
        UserError: A name or an id fits several pictures.
    """
    candidates = results.candidates
    if data and files and not all(candidates.file_names or [""]) and _is_near(files[0], Path(data)):
        folder, resolved = DatasetFolder(data, need_images=False), {file.resolve(): file for file in files}
        splits = {entry.path.resolve(): name for name in folder.splits for entry in folder.entries(name)}
        if resolved.keys() <= splits.keys():
            located = place_results(results, folder, likely=splits[next(iter(resolved))]).located
            pairs = ((index, path.resolve()) for found in located.values() for index, path in found.items())
            return {(index, resolved[path]) for index, path in pairs if path in resolved}

    # A candidates file may use one name in several splits. The files' folders must then say which is meant.
    names, stated = candidates.file_names or candidates.image_ids, candidates.image_splits
    repeats = bool(stated) and len(set(names)) < len(names)
    absolute, known = {file.absolute(): file for file in files}, defaultdict(list)
    for path in absolute:
        if (split := split_of(path) if repeats else "") is None:
            raise UserError(
                f"{results.path} uses the same image ids in several splits, and no folder of {path} is named "
                "after one. Give the results of these images alone."
            )
        known[split].append(Known("", path))
    return {
        (index, absolute[path])
        for split, found in locate(candidates, known)[-1].items()  # the last reading is that by stem
        for index, path in found.items()
        if not repeats or plain_split(stated[index]) == split
    }


def _is_near(file: Path, data: Path) -> bool:
    """Whether the dataset could hold `file`, and so is worth reading. A label file may lie beside images."""
    root = data if data.is_dir() else data.parent.parent
    return data.exists() and file.parent.resolve().is_relative_to(root.resolve())
