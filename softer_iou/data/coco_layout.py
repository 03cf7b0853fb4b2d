"""A COCO dataset's files: which JSON files are its splits, and where their images may be."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from softer_iou.data.folders import Folders, is_image
from softer_iou.data.labels import BAD_FILE
from softer_iou.data.problems import Problems
from softer_iou.data.splits import WHOLE, folder_splits, plain_split, usual_name, without_splits

Document = dict[str, list[Any]]

_LISTS = ("images", "annotations", "categories")
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_LVIS = (
    "LVIS labels, which leave most objects unlabelled, so that COCO's rules would score them wrongly; "
    "name a fully labelled COCO file instead"
)


def load_documents(root: Path, files: Sequence[Path], problems: Problems) -> dict[Path, Document]:
    """The three lists of each COCO file among `files`. One that should be a split but is not is an error."""
    candidates = [file for file in files if file.suffix.lower() == ".json"]
    candidates = [file for file in candidates if not file.name.startswith(_OTHER_TASKS)] or candidates
    documents, others = {}, {}
    for file in candidates:
        content = file.read_bytes()
        try:
            value = json.loads(content)
        except (ValueError, RecursionError) as error:
            others[file] = f"not valid JSON in UTF-8: {error}"
            in_annotations = "annotations" in str(file.relative_to(root)).lower()
            if (
                in_annotations
                or _is_named_as_split(file)
                or any(f'"{k}"'.encode() in content for k in _LISTS)
            ):
                problems.error(file, BAD_FILE, others[file])
            continue
        lists = {key: value.get(key) for key in _LISTS} if isinstance(value, dict) else {}
        if sum(isinstance(each, list) for each in lists.values()) < 2:
            if usual_name(file.stem) != "test" or not lists.get("images"):  # a test set may come unlabelled
                others[file] = "no `images`, `annotations` and `categories`"
            if not value and _is_named_as_split(file):
                problems.error(file, BAD_FILE, others[file])
        elif wrong := [key for key, each in lists.items() if each and not isinstance(each, list)]:
            problems.error(file, BAD_FILE, f"`{wrong[0]}` is not a list")
        elif any(isinstance(each, dict) and "neg_category_ids" in each for each in lists["images"] or ()):
            problems.error(file, _LVIS)
        else:
            documents[file] = {key: each or [] for key, each in lists.items()}
    patterns = {without_splits(str(file)) for file in documents}
    for file, reason in others.items():
        if without_splits(str(file)) in patterns:
            problems.error(file, BAD_FILE, reason)
    return documents


def name_files(root: Path, documents: dict[Path, Document]) -> dict[str, Path]:
    """Each split's file. The name comes from the file's, or else from its folder's."""
    files = list(documents)
    categories = [each for document in documents.values() for each in document["categories"]]
    classes = [str(each.get("name")) for each in categories if isinstance(each, dict)]
    of_folder = folder_splits([file.parent for file in files], root, classes)
    named = [usual_name(file.stem) or of_folder[file.parent] for file in files]
    if len(files) == 1:
        return {named[0] or WHOLE: files[0]}
    unnamed = {file.stem for file, name in zip(files, named, strict=True) if not name}
    if "val" not in named and unnamed & set(classes):  # `train.json` beside `bus.json` is no split
        return {file.relative_to(root).as_posix(): file for file in files}
    stems = [file.stem.removeprefix("instances_") for file in files]
    if len(set(stems)) < len(stems):
        stems = [file.relative_to(root).with_suffix("").as_posix() for file in files]
    return {
        name if name and named.count(name) == 1 else stem: file
        for file, name, stem in zip(files, named, stems, strict=True)
    }


def image_places(
    file: Path, root: Path, label_files: Sequence[Path], folders: Folders
) -> tuple[list[list[Path]], list[Path]]:
    """Where a file's images may be, as the `places` and `guesses` of `Folders.locate`.

    The split's own folders come first, as splits may reuse file names, and another split's are left out.
    """
    homes = [folder for folder in file.parents if folder.is_relative_to(root)]
    general = [
        found
        for home in homes
        for parts in (["images"], ["data"], ["JPEGImages"], ["img"], ["imgs"], [])
        if (found := folders.find(home, parts)) and found.is_dir()
    ]
    of_folder = folder_splits(homes, root, ())
    split = usual_name(file.stem) or of_folder[file.parent]
    children = [child for folder in general for child in folders.children(folder)]
    children = [child for child in children if not is_image(child) and child.is_dir()]
    own = [child for child in children if _is_named_after(file, child)]
    own += [child for child in children if split and usual_name(child.name) == split]
    inner = [found for folder in own if (found := folders.find(folder, ["images"]))]
    beside = [
        each for each in general if split and (of_folder.get(each) or of_folder.get(each.parent)) == split
    ]
    others = [other for other in label_files if other != file]
    guesses = [
        child
        for child in children
        if not (usual_name(child.name) and (split or others))
        and not any(other.is_relative_to(child) or _is_named_after(other, child) for other in others)
    ]
    return [list(dict.fromkeys([*beside, *own, *inner])), general], list(dict.fromkeys(guesses))


def _is_named_as_split(file: Path) -> bool:
    return plain_split(file.stem.lower().removeprefix("instances_")) is not None


def _is_named_after(file: Path, folder: Path) -> bool:
    return f"_{file.stem.lower()}".endswith(f"_{folder.name.lower()}")
