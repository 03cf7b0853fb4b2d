import json
import threading

import av
import numpy as np
import pytest
from PIL import Image

from softer_iou import Detections, UserError
from softer_iou.detectors.run import Run
from softer_iou.inference.media import RESULTS, find_files, fresh_folder, predict_files

BOX = [16, 8, 32, 16]  # x, y, width, height
FRAMES = 24


class BrightFinder:
    """A predictor that boxes the white pixels."""

    class_names = ("patch",)
    run = Run(class_names)

    def __call__(self, images):
        return list(map(self.find, images))

    def find(self, rgb):
        rows, columns = np.nonzero(rgb.min(axis=2) > 160)
        return Detections([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], [0.9], [0])


def scene(seed=0, size=(64, 96)):
    rgb = np.random.default_rng(seed).integers(0, 60, (*size, 3), dtype=np.uint8)
    rgb[8:24, 16:48] = 255
    return rgb


def write_video(path, codec="libx264", rotation=0, sound=0, size=(64, 96), **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=25)
        stream.codec_context.height, stream.codec_context.width = np.rot90(
            scene(0, size), -rotation // 90
        ).shape[:2]
        stream.codec_context.pix_fmt = {"mjpeg": "yuvj420p", "ffv1": "yuv444p"}.get(codec, "yuv420p")
        stream.codec_context.bit_rate = 4_000_000
        if rotation:
            stream.set_display_rotation(rotation)
        if sound:
            audio = container.add_stream("aac", rate=8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(
                np.zeros((1, 8000 * sound), "f4"), format="fltp", layout="mono"
            )
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode())
        for index in range(FRAMES):
            stored = np.ascontiguousarray(np.rot90(scene(index, size), -rotation // 90))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(stored, format="rgb24")))
        container.mux(stream.encode())
    return path


def run(folder, output, predictor=None):
    """The names of the files that failed, and the results."""
    failed = predict_files(predictor or BrightFinder(), find_files([folder]), output)
    return [file.name for file in failed], json.loads((output / RESULTS).read_text())


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def test_a_picture_that_cannot_be_written_costs_nothing_else(photos, tmp_path):
    names = ["a" * 240 + ".png", "b" * 251 + ".bmp", "b" * 251 + ".png", "c.png"]
    for name in names:
        Image.fromarray(scene()).save(photos / name)
    write_video(photos / ("b" * 251 + ".mp4"))
    failed, entries = run(photos, tmp_path / "out")
    assert failed == ["b" * 251 + ".mp4", names[2]]  # their numbered names are too long
    assert len(entries) == len(names) + FRAMES
    assert sorted(path.stem[0] for path in (tmp_path / "out").iterdir()) == ["a", "b", "c", "p"]


def test_every_picture_in_a_folder_is_read_or_reported(photos, tmp_path):
    picture = Image.fromarray(scene())
    (photos / "day2").mkdir()
    (photos / "day2" / RESULTS).write_text("[]")
    for name in ("a.heic", "b.avif", "day2/c.jpg"):
        picture.save(photos / name, quality=95)
    picture.save(photos / "d.tif", save_all=True, append_images=[Image.fromarray(np.roll(scene(), 8, 1))])
    picture.save(photos / "raw.dng", "TIFF")
    failed, entries = run(photos, tmp_path / "out")
    assert failed == ["raw.dng"]
    boxes = {entry["image_id"]: entry["bbox"] for entry in entries}
    assert boxes == {**dict.fromkeys("abcd", BOX), "d/1": [24, 8, 32, 16]}
    assert (tmp_path / "out" / "d-page1.jpg").exists()


def test_earlier_output_is_no_input(photos):
    Image.fromarray(scene()).save(photos / "a.jpg")
    write_video(photos / "b.mp4")
    assert run(photos, photos / "out")[0] == []
    assert find_files([photos]) == [photos / "a.jpg", photos / "b.mp4"]


VIDEOS = [
    ("v.mp4", "libx264", {"movflags": "faststart"}),
    ("v.mkv", "libx264", {}),
    ("v.webm", "libvpx-vp9", {}),
    ("v.avi", "mjpeg", {}),
    ("v.avi", "mpeg4", {}),
    ("v.wmv", "wmv2", {}),
    ("v.flv", "flv", {}),
    ("v.mpg", "mpeg2video", {}),
]


@pytest.mark.parametrize(("name", "codec", "options"), VIDEOS)
def test_a_video_is_read_whole_and_half_of_one_is_reported(photos, tmp_path, name, codec, options):
    file = write_video(photos / name, codec, **options)
    failed, entries = run(photos, tmp_path / "whole")
    assert (failed, [entry["frame"] for entry in entries]) == ([], list(range(FRAMES)))
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    failed, entries = run(photos, tmp_path / "half")
    assert failed == [name]
    assert 0 < len(entries) < FRAMES


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv"])
def test_sound_may_outlast_the_pictures(photos, tmp_path, name):
    write_video(photos / name, sound=3)
    failed, entries = run(photos, tmp_path / "out")
    assert (failed, len(entries)) == ([], FRAMES)


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_a_phones_video_is_upright(photos, tmp_path, rotation):
    write_video(photos / "v.mov", rotation=rotation)
    assert [entry["bbox"] for entry in run(photos, tmp_path / "out")[1]] == [BOX] * FRAMES


def test_the_output_is_what_browsers_play(photos, tmp_path):
    write_video(photos / "v.mkv", "ffv1", size=(63, 95))
    run(photos, tmp_path / "out")
    with av.open(tmp_path / "out" / "v.mp4") as container:
        (video,) = container.streams
        assert (
            video.codec_context.codec.canonical_name,
            video.codec_context.pix_fmt,
            video.average_rate,
        ) == ("h264", "yuv420p", 25)
        assert [(frame.height, frame.width) for frame in container.decode()] == [(64, 96)] * FRAMES


def test_a_crash_keeps_the_results_before_it(photos, tmp_path):
    class Failing(BrightFinder):
        def find(self, rgb):
            if len(rgb) > 64:
                raise RuntimeError("out of memory")
            return super().find(rgb)

    Image.fromarray(scene()).save(photos / "a.png")
    Image.fromarray(scene(size=(99, 99))).save(photos / "b.png")
    with pytest.raises(RuntimeError):
        run(photos, tmp_path / "out", Failing())
    assert [entry["image_id"] for entry in json.loads((tmp_path / "out" / RESULTS).read_text())] == ["a"]


def test_commands_at_once_never_share_a_folder(tmp_path):
    default, outcomes, all_claimed = tmp_path / "predictions", [], threading.Barrier(4, timeout=60)

    def command(wanted):
        try:
            with fresh_folder(wanted, default) as folder:
                outcomes.append(folder.name)
                all_claimed.wait()
        except UserError:
            outcomes.append("refused")
            all_claimed.wait()

    threads = [threading.Thread(target=command, args=[each]) for each in [None, tmp_path / "named"] * 2]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(outcomes) == ["named", "predictions", "predictions-2", "refused"]
