"""The detectors of transformers, as small random models in folders."""

import json

import pytest
import torch
from map_checks import assert_maps_line_up, assert_same_detections, noise

from softer_iou.data import load_dataset
from softer_iou.detectors import InputImage
from softer_iou.detectors.frozen import HeadSettings, load_heads, read_heads, train_heads
from softer_iou.detectors.models import create_detector
from softer_iou.detectors.renamed import Renamed
from softer_iou.detectors.transformers import MODEL_TYPES
from softer_iou.errors import UserError

hf = pytest.importorskip("transformers")

NAMES = ("cat", "dog", "bird")
BY_EDGES, SQUARE = {"shortest_edge": 150, "longest_edge": 250}, {"height": 160, "width": 160}
STAGES = {"hidden_sizes": [8, 12, 16, 20], "depths": [1] * 4, "embedding_size": 8}
DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 16, "num_queries": 10}
ENCODER = {"encoder_layers": 1, "encoder_ffn_dim": 16}
VIT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def config_and_processor(kind):
    """A small config's arguments, and the processor that such models are published with."""
    if kind == "yolos":
        arguments = VIT | {"intermediate_size": 16, "num_detection_tokens": 10, "image_size": [64, 64]}
        return arguments, hf.YolosImageProcessor(size=BY_EDGES)
    if kind in ("lw_detr", "rf_detr"):
        vit = VIT | {"image_size": 160, "out_indices": [1]}
        if kind == "lw_detr":
            backbone = hf.LwDetrViTConfig(**vit, num_windows=4, window_block_indices=[])
        else:
            backbone = hf.RfDetrDinov2Config(**vit, num_windows=1, patch_size=16)
        extra = {"projector_scale_factors": [1.0]} if kind == "lw_detr" else {}
        arguments = DECODER | extra | {"backbone_config": backbone, "group_detr": 1}
        return arguments, hf.DeformableDetrImageProcessor(size=SQUARE)
    if kind in ("rt_detr", "rt_detr_v2", "d_fine", "deimv2"):
        hybrid = {
            "encoder_hidden_dim": 32,
            "encoder_in_channels": [12, 16, 20],
            "decoder_in_channels": [32] * 3,
        }
        backbone = hf.RTDetrResNetConfig(**STAGES, out_indices=[2, 3, 4])
        arguments = DECODER | ENCODER | hybrid | {"backbone_config": backbone}
        return arguments, hf.RTDetrImageProcessor(size=SQUARE)
    arguments = DECODER | ENCODER | {"backbone_config": hf.ResNetConfig(**STAGES, out_indices=[2, 3, 4])}
    if kind == "dab-detr":
        arguments["hidden_size"] = arguments.pop("d_model")
    is_softmax = kind in ("detr", "table-transformer")
    return arguments, (hf.DetrImageProcessor if is_softmax else hf.ConditionalDetrImageProcessor)(
        size=BY_EDGES
    )


def save_model(folder, kind, processor=None, seed=0):
    arguments, usual = config_and_processor(kind)
    torch.manual_seed(seed)
    config = hf.AutoConfig.for_model(kind, id2label=dict(enumerate(NAMES)), **arguments)
    model, processor = hf.AutoModelForObjectDetection.from_config(config).eval(), processor or usual
    for name, parameter in model.named_parameters():
        if parameter.shape == (len(NAMES),) and name.endswith("bias"):
            parameter.data.zero_()  # it starts so low that nothing would be found
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def strides(detector):
    return [shape.stride for shape in detector.map_shapes.values()]


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_candidates_are_the_librarys_own_and_maps_line_up(kind, tmp_path):
    model, processor = save_model(tmp_path, kind)
    detector, rgb = create_detector(f"hf:{tmp_path}", device="cpu"), noise(210, 130)
    with torch.no_grad():
        outputs = model.to(memory_format=torch.channels_last)(**processor(images=rgb, return_tensors="pt"))
    (own,) = processor.post_process_object_detection(outputs, 0.05, [(130, 210)])
    assert_same_detections(
        detector([InputImage(rgb)])[0].candidates, own["boxes"], own["scores"], own["labels"]
    )
    assert (detector.class_names, detector.own_pipeline) == (NAMES, "")
    assert strides(detector) == {"yolos": [16, 16], "lw_detr": [16], "rf_detr": [16]}.get(
        kind, [4, 8, 16, 32]
    )
    from_tokens = not hasattr(model.config, "encoder_in_channels")  # the next tests check those
    names = [name for name in detector.map_shapes if not (from_tokens and name.startswith("encoder"))]
    assert_maps_line_up(detector, 210, 130, names)


@pytest.mark.parametrize("kind", ["detr", "dab-detr", "table-transformer", "deformable_detr"])
def test_the_encoders_tokens_return_to_their_cells(kind, tmp_path):
    save_model(tmp_path, kind)
    detector, projected = create_detector(f"hf:{tmp_path}", device="cpu"), []
    body = detector.module.model

    def pass_through(layer, arguments, keywords, output):
        output["last_hidden_state"] = keywords["inputs_embeds"]

    body.encoder.register_forward_hook(pass_through, with_kwargs=True)
    for projection in body.input_proj if kind == "deformable_detr" else [body.input_projection]:
        projection.register_forward_hook(lambda layer, inputs, output: projected.append(output))
    maps = detector([InputImage(noise(130, 210))])[0].maps.by_name
    encoded = [each for name, each in maps.items() if name.startswith("encoder")]
    torch.testing.assert_close(encoded, projected[:3])


def test_yolos_tokens_return_to_their_patches(tmp_path):
    save_model(tmp_path, "yolos")
    detector, embedded = create_detector(f"hf:{tmp_path}", device="cpu"), []
    vit = detector.module.vit
    vit.embeddings.position_embeddings.data.zero_()
    vit.embeddings.register_forward_hook(lambda layer, inputs, output: embedded.append(output))
    vit.layernorm.register_forward_hook(lambda *_: embedded[0])
    maps = detector([InputImage(noise(130, 210))])[0].maps.by_name
    torch.testing.assert_close(maps["encoder"], maps["patches"])


def test_a_processor_that_pads_and_another_input_size(tmp_path):
    size, pad_size = {"max_height": 128, "max_width": 128}, {"height": 128, "width": 128}
    save_model(tmp_path, "rt_detr", hf.RTDetrImageProcessor(size=size, pad_size=pad_size, do_pad=True))
    detector = create_detector(f"hf:{tmp_path}", input_size=256, device="cpu")
    assert detector([InputImage(noise(200, 125))])[0].maps.input_wh.tolist() == [[256, 160]]
    assert_maps_line_up(detector, 200, 125)


def test_the_fingerprint_follows_weights_and_size_but_not_the_folder(tmp_path):
    for name, seed in [("a", 0), ("copy", 0), ("other", 1)]:
        save_model(tmp_path / name, "detr", seed=seed)
    a, copy, other = (create_detector(f"hf:{tmp_path / name}") for name in ("a", "copy", "other"))
    smaller = create_detector(f"hf:{tmp_path / 'a'}", input_size=90)
    assert smaller([InputImage(noise(40, 30))])[0].maps.input_wh.tolist() == [[120, 90]]
    with pytest.raises(UserError, match="2000×1"):
        smaller([InputImage(noise(2000, 1))])
    assert a.fingerprint == copy.fingerprint
    assert len({a.fingerprint, other.fingerprint, smaller.fingerprint}) == 3


@pytest.mark.parametrize("kind", ["detr", "yolos"])
def test_heads_join_the_model_when_it_is_loaded_again(kind, scenes, tmp_path):
    save_model(tmp_path / "model", kind)
    dataset, image = load_dataset(scenes, "val"), InputImage(noise(90, 70))
    class_map = dict(zip(NAMES, dataset.class_names, strict=False))
    first, again = (
        Renamed(create_detector(f"hf:{tmp_path / 'model'}"), dataset.class_names, class_map) for _ in range(2)
    )
    train_heads(first, dataset, tmp_path / "run", HeadSettings(max_images=3, max_epochs=1))
    (plain,), (judged,) = first([image]), load_heads(tmp_path / "run", again)([image])
    assert len(plain.candidates) and torch.equal(judged.candidates.boxes, plain.candidates.boxes)
    assert judged.candidates.next_boxes.isfinite().all()
    neck = read_heads(tmp_path / "run").heads.neck
    as_in_training = neck.from_reduced(neck.reduce(list(plain.maps.by_name.values())))
    torch.testing.assert_close(judged.maps.by_name, as_in_training, atol=0.01, rtol=0)


def test_what_is_no_detector_is_refused(tmp_path):
    hf.ResNetConfig().save_pretrained(tmp_path / "classifier")
    with pytest.raises(UserError, match="'resnet' gives no feature maps"):
        create_detector(f"hf:{tmp_path / 'classifier'}")
    model, _ = save_model(tmp_path / "headless", "detr")
    model.model.save_pretrained(tmp_path / "headless")
    with pytest.raises(UserError, match="not a trained detector"):
        create_detector(f"hf:{tmp_path / 'headless'}")


def test_a_models_own_code_is_never_run(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="cannot load"):
        create_detector(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()
