"""Which of a dataset's classes each class of a results file is: by name, by a map, or as the boxes show."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from softer_iou.data import Dataset
from softer_iou.data.class_map import LEFT_OUT, listed, match_classes, pair_names
from softer_iou.errors import UserError
from softer_iou.evaluation import coco_classes
from softer_iou.evaluation.evidence import Sample
from softer_iou.evaluation.locate import as_number
from softer_iou.evaluation.results import Results

logger = logging.getLogger(__name__)

_HIT_IOU = 0.5
_DOCUMENTED = "the dataset's own ids"
# A way of counting beats another if it is right this many times as often on the boxes where they differ.
_LEAD = 3
_FEWEST_TO_OVERRULE = 2  # boxes, where the dataset's own ids would also fit
_MANY_HITS = 20
# A label stands for another class if it lies on that class's objects this often and this consistently.
_FEWEST_HITS, _CONSISTENT, _MOST_MISREAD = 3, 0.8, 0.25

Hits = Counter[tuple[str, str]]  # boxes that lie on an object, by their label and the object's class


@dataclass
class ClassReading:
    """The dataset's class name for each label of a detector.

    Attributes:
        labels: The label of each of the results' classes: its name, or else its id.
        class_map: A name for each label, and for others that the detector could give; "" to leave it out.
    """

    labels: list[str]
    class_map: dict[str, str]

    @property
    def names(self) -> list[str]:
        """The class name of each of the results' classes."""
        return [self.class_map.get(label, LEFT_OUT) for label in self.labels]


def read_classes(
    results: Results, dataset: Dataset, samples: Sequence[Sample], class_map: Mapping[str, str]
) -> ClassReading:
    """Settle the classes against labelled images, and log whatever is not plain.

    Raises:
        UserError: The classes cannot be matched, or the boxes support no one way of counting them.
    """
    labels, by_name, class_map = _labels(results, dataset.class_names, class_map)
    if by_name:
        indices = match_classes(labels, dataset.class_names, class_map, complete=False)
        return ClassReading(labels, {**class_map, **_named(labels, indices, dataset.class_names)})
    used = {labels[index] for index in results.candidates.detections.classes.unique().tolist()}
    if any(key.isdecimal() or key in used for key in class_map):
        table = _named(
            list(class_map), pair_names(list(class_map), dataset.class_names, class_map), dataset.class_names
        )
        if used and used.isdisjoint(table):
            raise UserError(f"--class-map names none of the ids in {results.path}: {listed(sorted(used))}.")
    else:
        table = _count_classes(results, used, dataset, _hits(samples, labels, dataset), class_map)
    if left_out := sorted(label for label in used if not table.get(label)):
        logger.warning("The detector's classes %s: not among the dataset's, and left out.", listed(left_out))
    return ClassReading(labels, dict.fromkeys(left_out, LEFT_OUT) | table)


def apply_class_map(
    results: Results, class_names: Sequence[str], class_map: Mapping[str, str]
) -> ClassReading:
    """Read the classes as a stored map says, where there are no labels to check them against."""
    labels, by_name, class_map = _labels(results, class_names, class_map)
    if not by_name:
        check_numbering(
            labels, class_map, "Give them as they were then, or name each with --class-map ID=NAME,..."
        )
    known = labels if by_name else [label for label in labels if label in class_map]
    reading = ClassReading(labels, _named(known, pair_names(known, class_names, class_map), class_names))
    if labels and not any(reading.names) and not any(label in class_map for label in labels):
        raise UserError(
            f"The classes of {results.path}, {listed(labels)}, are none of those that the run knows: "
            f"{listed(class_map or class_names)}. Give results of the same detector, in the same form."
        )
    if left_out := [label for label, name in zip(labels, reading.names, strict=True) if not name]:
        logger.warning("The detector's classes %s: not among the run's, and left out.", listed(left_out))
    return reading


def check_numbering(labels: Sequence[str], class_map: Mapping[str, str], remedy: str) -> None:
    """Refuse ids that are those of a stored map moved by one, as Ultralytics' JSON and text files differ."""
    known, used = ({int(label) for label in each if label.isdecimal()} for each in (class_map, labels))
    if known and not used <= known and any({i + step for i in used} <= known for step in (-1, 1)):
        raise UserError(
            f"The class ids include {min(used - known)}, and those that the run was fitted to go from "
            f"{min(known)} to {max(known)}, so they seem to be counted in another way. {remedy}"
        )


def _labels(
    results: Results, class_names: Sequence[str], class_map: Mapping[str, str]
) -> tuple[list[str], bool, dict[str, str]]:
    """The results' labels, whether they are names, and the map with those labels as its keys."""
    names, ids = results.candidates.class_names, [as_number(i) for i in results.candidates.category_ids]
    # A detector that knows no names may write its numbers in their place.
    if not names or (all(map(str.isdecimal, names)) and set(names).isdisjoint(class_names)):
        return (
            [as_number(name) for name in names] or ids,
            False,
            {as_number(k): v for k, v in class_map.items()},
        )
    name_of = {key: name for key, name in zip(ids, names, strict=False) if key not in names}
    return names, True, {name_of.get(key, key): name for key, name in class_map.items()}


def _named(labels: Sequence[object], indices: Sequence[int], names: Sequence[str]) -> dict[str, str]:
    return {str(label): names[i] if i >= 0 else LEFT_OUT for label, i in zip(labels, indices, strict=True)}


def _hits(samples: Sequence[Sample], labels: Sequence[str], dataset: Dataset) -> Hits:
    """Empty for a detector so poor that its few hits are chance."""
    hits: Hits = Counter()
    labelled = [sample for sample in samples if len(sample.image.boxes)]
    images_hit = 0
    for sample in labelled:
        overlaps = sample.overlaps()
        close = overlaps.max(axis=1) >= _HIT_IOU
        classes = sample.image.classes[overlaps.argmax(axis=1)[close]]
        hits.update(
            (labels[a], dataset.class_names[b]) for a, b in zip(sample.labels[close], classes, strict=True)
        )
        images_hit += bool(close.any())
    varied = len({label for label, _ in hits}) > 1 and hits.total() >= _MANY_HITS
    return hits if 2 * images_hit >= len(labelled) or varied else Counter()


def _ways_to_count(
    used: set[str], dataset: Dataset, class_map: Mapping[str, str]
) -> dict[str, dict[str, str]]:
    """By a description, each way of numbering that could have given the `used` labels."""
    names, ids = dataset.class_names, [as_number(str(each)) for each in dataset.category_ids]
    documented = {_DOCUMENTED: dict(zip(ids, names, strict=True))}
    if not all(label.isdecimal() for label in used):
        return documented
    numberings = {f"the dataset's classes counted from {n}": range(n, n + len(names)) for n in (0, 1)}
    shifted = {"plus": 1, "minus": -1} if all(map(str.isdecimal, ids)) else {}
    numbered = {f"the dataset's ids {word} 1": [int(i) + step for i in ids] for word, step in shifted.items()}
    ways = documented | {
        way: dict(zip(map(str, numbers), names, strict=True))
        for way, numbers in {**numberings, **numbered}.items()
        if all(int(label) >= min(numbers, default=0) for label in used)
    }
    as_coco, coco_ways = pair_names(coco_classes.NAMES, names, class_map), {}
    for way, coco_numbers in [
        ("COCO's ids, from 1 to 90", coco_classes.IDS),
        ("COCO's 80 classes counted from 0", range(80)),
        ("COCO's 80 classes counted from 1", range(1, 81)),
    ]:
        if max(as_coco) >= 0 and used <= (table := _named(coco_numbers, as_coco, names)).keys():
            coco_ways[way] = table
    if unknown := [key for key in class_map if key not in coco_classes.NAMES or not coco_ways]:
        raise UserError(f"--class-map names {listed(unknown)}, but the results have only ids: map those.")
    return coco_ways if class_map else ways | coco_ways


def _count_classes(
    results: Results, used: set[str], dataset: Dataset, hits: Hits, class_map: Mapping[str, str]
) -> dict[str, str]:
    """The one way of numbering that the boxes support; the documented one where they say nothing."""
    ways = _ways_to_count(used, dataset, class_map)
    own_ids_fit = _DOCUMENTED in ways and used <= ways[_DOCUMENTED].keys()
    distinct: dict[tuple[str, ...], str] = {}
    for way, table in ways.items():
        if not own_ids_fit or used <= table.keys():
            distinct.setdefault(tuple(table.get(label, LEFT_OUT) for label in sorted(used)), way)

    def right(way: str, unlike: str | None = None) -> int:
        pairs = [(label, name) for label, name in hits if ways[way].get(label) == name]
        return sum(
            hits[label, name] for label, name in pairs if not unlike or ways[unlike].get(label) != name
        )

    def beats(way: str, other: str) -> bool:
        return right(way, unlike=other) > _LEAD * right(other, unlike=way)

    named = {way: sum(hits[pair] for pair in hits if ways[way].get(pair[0])) for way in distinct.values()}
    supported = [way for way in distinct.values() if 2 * right(way) > named[way]]
    best = [way for way in supported if not any(beats(other, way) for other in supported)]
    if own_ids_fit and not any(beats(way, _DOCUMENTED) for way in best):
        best = [_DOCUMENTED]
    elif own_ids_fit:
        best = [way for way in best if right(way, unlike=_DOCUMENTED) >= _FEWEST_TO_OVERRULE]
    elif _DOCUMENTED in best:
        best = [_DOCUMENTED]
    if len(best) == 1 and not _is_another_order(ways[best[0]], hits):
        if best[0] != _DOCUMENTED:
            logger.warning("Reading the category ids of %s as %s, as its boxes show.", results.path, best[0])
        return ways[best[0]]

    known = [f"{i} ({name})" for i, name in zip(dataset.category_ids, dataset.class_names, strict=True)]
    unknown = sorted(used - {as_number(str(each)) for each in dataset.category_ids})
    usual = {label: name for (label, name), _ in reversed(hits.most_common())}
    example = ",".join(f"{label}={usual[label]}" for label in sorted(usual)[:100])
    raise UserError(
        (f"The dataset has no class with the id {listed(unknown)}. Its" if unknown else "The dataset's")
        + f" classes are {', '.join(known[:100])}, "
        f"and the boxes of {results.path} support no one way of counting them. Give each detection a "
        "category_name, or give --class-map ID=NAME,..."
        + (f" Going by the objects that the boxes lie on, that is {example!r}." if example else "")
    )


def _is_another_order(table: Mapping[str, str], hits: Hits) -> bool:
    """Whether several labels each keep to the objects of a class that `table` does not give them."""
    totals: Counter[str] = Counter()
    for (label, _), count in hits.items():
        totals[label] += count
    steady = {pair: count for pair, count in hits.items() if count >= _CONSISTENT * totals[pair[0]]}
    misread = {(label, name): count for (label, name), count in steady.items() if table.get(label) != name}
    if sum(misread.values()) < _CONSISTENT * hits.total():  # so rare labels may have been misled by chance
        misread = {pair: count for pair, count in misread.items() if count >= _FEWEST_HITS}
    return len({name for _, name in misread}) > 1 and sum(misread.values()) >= _MOST_MISREAD * hits.total()
