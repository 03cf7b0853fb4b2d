import json

import cv2
import numpy as np
import pytest
from data.sample_sets import coco_document, write, write_image, write_set
from PIL import ExifTags, Image, ImageOps

from softer_iou.cli import main
from softer_iou.data import images, load_dataset, read_image
from softer_iou.errors import UserError


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", ".jpg"),
        ("P", ".png"),
        ("LA", ".png"),
        ("RGBA", ".png"),
        ("CMYK", ".jpg"),
        ("I;16", ".png"),
        ("I;16", ".tif"),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, suffix):
    grey = (
        Image.new("I;16", (6, 4), 102 * 257) if mode == "I;16" else Image.new("L", (6, 4), 102).convert(mode)
    )
    grey.save(file := tmp_path / f"grey{suffix}")
    pixels = read_image(file)
    assert (pixels.shape, pixels.dtype, pixels.flags.writeable) == ((4, 6, 3), np.uint8, True)
    np.testing.assert_allclose(pixels, 102, atol=1)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(9))
def test_orientation_agrees_with_pillow(tmp_path, suffix, orientation):
    file = write_image(tmp_path / f"x{suffix}", exif=exif(orientation))
    with Image.open(file) as image:
        expected = ImageOps.exif_transpose(image)
    np.testing.assert_array_equal(read_image(file), expected)
    assert images.inspect_image(file).upright == expected.size


@pytest.mark.parametrize(
    ("stored_box", "drawn_box", "stated", "warns"),
    [
        ((10, 10, 30, 20), (20, 10, 30, 30), (40, 80), False),  # upright, by the stated size
        ((10, 10, 30, 20), (10, 10, 30, 20), (80, 40), False),  # stored, by the stated size
        ((50, 10, 70, 20), (20, 50, 30, 70), (0, 0), False),  # fits the upright image only
        ((50, 10, 70, 20), (50, 10, 70, 20), (0, 0), False),  # fits the stored image only
        ((50, 10, 70, 20), (20, 50, 30, 70), (80, 40), True),  # the tool showed one and measured the other
        ((10, 10, 30, 20), (20, 10, 30, 30), (0, 0), True),  # nothing tells
    ],
)
def test_boxes_land_on_the_objects_of_a_turned_photo(tmp_path, caplog, stored_box, drawn_box, stated, warns):
    photo = Image.new("L", (80, 40))
    photo.paste(255, stored_box)
    photo.save(tmp_path / "photo.jpg", exif=exif(6), quality=100)
    document = coco_document({"photo": [("ant", drawn_box)]})
    document["images"][0].update(width=stated[0], height=stated[1])
    (record,) = load_dataset(write(tmp_path / "labels.json", json.dumps(document))).images
    pixels = read_image(record.path, record.apply_exif)
    x1, y1, x2, y2 = record.boxes[0].astype(int)
    assert pixels.shape[:2] == (record.height, record.width)
    assert pixels[y1:y2, x1:x2].min() > 200
    assert ("photo.jpg" in caplog.text) == warns


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".webp", ".tif"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.7])
@pytest.mark.parametrize("use", [read_image, images.inspect_image])
def test_truncated_images_are_named(tmp_path, suffix, kept, use):
    file = write_image(tmp_path / f"cut{suffix}")
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(UserError, match=f"cut{suffix}"):
        use(file)


def test_bytes_after_a_jpeg_are_harmless(tmp_path):
    file = write_image(tmp_path / "phone.jpg")
    file.write_bytes(file.read_bytes() + b"a maker's trailer")
    assert images.inspect_image(file).stored == (80, 40)


@pytest.mark.parametrize(
    ("size", "cause"),
    [("13000 13000", "150 megapixels"), ("90000 90000", "150 megapixels"), ("1000 2", "100 times")],
)
def test_limits_are_judged_from_the_header(tmp_path, size, cause):
    with pytest.raises(UserError, match=cause):
        read_image(write(tmp_path / "large.pgm", f"P5 {size} 255\n"))


def test_photos_that_do_not_tell_follow_those_that_do(tmp_path):
    labels = {"tells": [("ant", (50, 10, 70, 20))], "half turn": [("ant", (10, 10, 30, 20))]}
    write_set("coco", tmp_path, labels)
    write_image(tmp_path / "images" / "tells.jpg", exif=exif(6))
    write_image(tmp_path / "images" / "half turn.jpg", exif=exif(3))
    assert [image.apply_exif for image in load_dataset(tmp_path).images] == [False, False]


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("filling", [bytes(300), bytes(range(200)), b""])
def test_damage_in_the_middle_of_a_jpeg(tmp_path, capsys, filling, progressive):
    file = write_image(
        write_set("voc", tmp_path / "set") / "images" / "a.jpg", progressive=progressive, quality=95
    )
    data = file.read_bytes()
    file.write_bytes(data[:-800] + filling + data[-400:])
    with pytest.raises(images.ImageError, match="damaged"):
        read_image(file)
    assert main(["check-data", str(tmp_path)]) == 2
    assert str(file) in capsys.readouterr().out


@pytest.mark.parametrize(("marker", "extra"), [(b"\xff\xd9", bytes(40)), (b"\xff\xdb", b"junk")])
def test_padding_in_a_jpeg_changes_no_pixel(tmp_path, marker, extra):
    file = write_image(tmp_path / "a.jpg")
    expected = np.array(Image.open(file))
    file.write_bytes(file.read_bytes().replace(marker, extra + marker, 1))
    np.testing.assert_array_equal(read_image(file), expected)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_twelve_bit_data_has_one_scale_for_all_splits(tmp_path, suffix, channels):
    shades = np.random.default_rng(0).integers(0, 256, (40, 80, channels), dtype=np.uint16)
    for split, values in {"train": shades * 16, "val": shades}.items():
        write(tmp_path / split / "a.txt", "0 0.5 0.5 0.5 0.5")
        cv2.imwrite(str(tmp_path / split / f"a{suffix}"), values[..., ::-1])
    train, val = load_dataset(tmp_path, "train"), load_dataset(tmp_path, "val")
    assert train.white_level == val.white_level == 4095
    assert (read_image(train.images[0].path, white_level=4095) == shades).all()
    assert (read_image(val.images[0].path, white_level=4095) == shades // 16).all()
    assert (read_image(train.images[0].path) == shades // 16).all()


def test_eight_bit_files_have_no_scale(tmp_path):
    file = write_image(tmp_path / "a.png")
    write(tmp_path / "a.txt", "0 0.5 0.5 0.5 0.5")
    assert load_dataset(tmp_path).white_level == 65535
    np.testing.assert_array_equal(read_image(file, white_level=4095), Image.open(file))


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_phone_formats_are_read_upright(tmp_path, suffix, orientation):
    photo = Image.new("RGB", (128, 64))
    photo.paste("white", (0, 0, 64, 32))
    photo.save(file := tmp_path / f"a{suffix}", exif=exif(orientation).tobytes())
    expected = np.rot90(photo, -1 if orientation == 6 else 0)
    assert np.abs(read_image(file) - expected.astype(int)).mean() < 3
    assert images.inspect_image(file).upright == expected.shape[1::-1]
