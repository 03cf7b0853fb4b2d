import pytest

from softer_iou.data.class_map import match_classes, read_class_map
from softer_iou.errors import UserError


@pytest.mark.parametrize(
    "text", ['{\n\t"couch": "sofa",\n\t"7": "no",\n\t"tv": null\n}', "\ufeffcouch: sofa\r\n7: no\r\ntv:\r\n"]
)
def test_a_map_is_the_same_inline_and_in_a_file(tmp_path, text):
    (tmp_path / "map").write_bytes(text.encode())
    expected = {"couch": "sofa", "7": "no", "tv": ""}
    for value in (tmp_path / "map", "couch=sofa, 7 = no,tv=", {"couch": "sofa", 7: "no", "tv": None}):
        assert read_class_map(value) == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("a=b,c", "'c' is not one"),
        ("a=b,a=c", "two classes"),
        ("absent.json", "neither a file"),
        ({"a": []}, "one class"),
    ],
)
def test_a_bad_map_is_explained(value, message):
    with pytest.raises(UserError, match=message):
        read_class_map(value)


@pytest.mark.parametrize(
    ("detector", "dataset", "class_map", "expected"),
    [
        (["Dining Table", "couch", "tv", "kite"], ["tvmonitor", "sofa", "diningtable"], {}, [2, 1, 0, -1]),
        (["couch", "sofa"], ["sofa"], {}, [-1, 0]),
        (["Cat", "cat"], ["cat", "Cat"], {}, [1, 0]),
        (["bus", "car", "cat"], ["cat", "vehicle"], {"bus": "vehicle", "car": "vehicle"}, [1, 1, 0]),
        (["a", "b"], ["a", "b"], {"a": "b", "b": "a"}, [1, 0]),
        (["cars", "cat"], ["car", "cat"], {"cars": ""}, [-1, 1]),
        (["screw m10", "cat"], ["screw m11", "cat"], {}, [-1, 1]),
    ],
)
def test_classes_match_by_name(detector, dataset, class_map, expected):
    assert match_classes(detector, dataset, class_map) == expected


def test_what_is_renamed_left_out_or_lacking_is_said(caplog):
    caplog.set_level("INFO", "softer_iou")
    match_classes(["couch", "kite"], ["sofa", "dog"])
    assert all(words in caplog.text for words in ("'couch' as 'sofa'", "'kite': not among", "no 'dog'"))


@pytest.mark.parametrize(
    ("detector", "class_map", "message"),
    [
        (["kite"], {}, "no class in common"),
        (["cars", "cat"], {}, "--class-map 'cars=car'"),
        (["cat"], {"dog": "car"}, "'dog', which the detector does not have"),
        (["cat"], {"cat": "dog"}, "'dog', which the dataset does not have"),
    ],
)
def test_a_doubtful_match_is_refused(detector, class_map, message):
    with pytest.raises(UserError, match=message):
        match_classes(detector, ["car", "cat"], class_map)
