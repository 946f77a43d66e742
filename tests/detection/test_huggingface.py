import json
import math
import shutil
import sys

import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData
from PIL import Image
from safetensors.torch import load_file, save_file

import mmconsistent
from mmconsistent.detection.detectors import huggingface
from mmconsistent.detection.inference.detect import detect
from mmconsistent.engine.opening import open_model
from mmconsistent.errors import UserError
from tests.detection.pretrained import (
    assert_onnx_gives_predicts_boxes,
    assert_pseudo_boxes_change_the_gradient,
    assert_resumes_exactly,
    assert_same_boxes,
    picture,
    predicted,
    predictor_of,
    runner_of,
    started,
    train,
    view_of,
)

transformers = pytest.importorskip("transformers", reason="needs the transformers extra")

NAMES = ["7", "3", "crane", "bird"]
LAYERS = {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 12}
LAYERS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4, "layer_type": "basic"}
RESNET |= {"out_indices": [2, 3, 4]}
DETR = LAYERS | {"d_model": 32, "backbone_config": RESNET | {"model_type": "resnet"}}
RT_DETR = DETR | {"backbone_config": RESNET | {"model_type": "rt_detr_resnet"}, "num_denoising": 6}
RT_DETR |= {"encoder_in_channels": [16] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
HGNET = {"model_type": "hgnet_v2", "stem_channels": [3, 8, 8], "out_indices": [2, 3, 4], "hidden_sizes": [16] * 4}
HGNET |= {"stage_in_channels": [8, 16, 16, 16], "stage_mid_channels": [8] * 4, "stage_out_channels": [16] * 4}
HGNET |= {"stage_num_blocks": [1] * 4, "stage_numb_of_layers": [1] * 4}
D_FINE = RT_DETR | {"backbone_config": HGNET, "depth_mult": 0.34}
VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64, "patch_size": 8}
WINDOWED = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 32, "num_queries": 12, "group_detr": 2}
WINDOWED |= {"c2f_num_blocks": 1, "decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}
LW_VIT = VIT | {"model_type": "lw_detr_vit", "window_block_indices": [0], "num_windows": 4, "out_indices": [1, 2]}
RF_VIT = VIT | {"model_type": "rf_detr_dinov2", "num_windows": 2, "out_indices": [2]}
KEEPS, STRETCHES = {"size": {"shortest_edge": 64, "longest_edge": 64}}, {"size": {"height": 64, "width": 64}}
MODELS = {
    "detr": (DETR | {"backbone_config": {"model_type": "timm_backbone", "backbone": "test_resnet"}}, "Detr", KEEPS),
    "rt_detr": (RT_DETR, "RTDetr", STRETCHES),
    "d_fine": (D_FINE, "RTDetr", STRETCHES),
    "conditional_detr": (DETR, "ConditionalDetr", KEEPS),
    "dab-detr": (LAYERS | {"hidden_size": 32, "backbone_config": DETR["backbone_config"]}, "ConditionalDetr", KEEPS),
    "deformable_detr": (DETR | {"with_box_refine": True, "d_model": 64}, "DeformableDetr", KEEPS),
    "deimv2": (D_FINE, "RTDetr", STRETCHES),
    "lw_detr": (WINDOWED | {"backbone_config": LW_VIT, "projector_scale_factors": [1.0]}, "DeformableDetr", STRETCHES),
    "rf_detr": (WINDOWED | {"backbone_config": RF_VIT}, "RfDetr", STRETCHES),
    "rt_detr_v2": (RT_DETR, "RTDetr", STRETCHES),
    "table-transformer": (DETR, "Detr", KEEPS),
    "yolos": (VIT | {"intermediate_size": 32, "image_size": [64, 64], "patch_size": 16}, "Yolos", KEEPS),
}
TRAINED = ["detr", "rt_detr", "d_fine"]


def write_model(model_type, folder, names=NAMES, processor=None):
    """With weights large enough that every query and every image gives other scores."""
    settings, processor_name, sizes = MODELS[model_type]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    config.id2label = dict(enumerate(names))
    torch.manual_seed(0)
    model = transformers.AutoModelForObjectDetection.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "sampling_offsets" not in name:
            gain = 2 if parameter.ndim == 4 else 1
            torch.nn.init.normal_(parameter, std=1 if "query" in name else math.sqrt(gain / parameter[0].numel()))
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.reset_parameters()
    model.save_pretrained(folder)
    getattr(transformers, f"{processor_name}ImageProcessor")(**processor or sizes).save_pretrained(folder)
    return f"hf:{folder}"


def assert_the_library_gives_predicts_boxes(folder, predictor, pixels, tolerance=1e-4):
    network = transformers.AutoModelForObjectDetection.from_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    with torch.no_grad():
        outputs = network(**processor(Image.fromarray(pixels), return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, 0.0, [pixels.shape[:2]])
    limits = torch.tensor(pixels.shape[1::-1] * 2)
    found = InstanceData(**found | {"boxes": found["boxes"].clamp(0 * limits, limits)})
    found = found[found.scores.argsort(descending=True)]
    found = found[(found.boxes[:, 2:] > found.boxes[:, :2]).all(1)]
    assert_same_boxes(predicted(predictor, pixels), found.boxes, found.scores, found.labels, tolerance)
    assert tuple(network.config.id2label.values()) == predictor.classes


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: write_model(name, tmp_path_factory.mktemp(name)) for name in TRAINED}


@pytest.fixture(scope="module", params=TRAINED)
def trained(request, models, scenes, tmp_path_factory):
    """The folder that it starts from is a copy, and is gone when the checkpoint is used."""
    start = shutil.copytree(models[request.param][3:], tmp_path_factory.mktemp("start") / "model")
    runner = train(runner_of(f"hf:{start}", scenes, tmp_path_factory.mktemp("run")))
    shutil.rmtree(start)
    return runner, models[request.param]


def test_it_learns_from_pseudo_boxes_and_resumes_exactly(trained, scenes, tmp_path):
    runner, name = trained
    assert_pseudo_boxes_change_the_gradient(runner)
    assert_resumes_exactly(name, scenes, runner.folder.path, tmp_path / "resumed")


def test_both_exports_give_predicts_boxes(trained, scenes, tmp_path):
    run = trained[0].folder.path
    predictor = predictor_of(run)
    assert_onnx_gives_predicts_boxes(run, predictor, picture(scenes, 64, 40), tmp_path / "model.onnx")
    mmconsistent.export(run, "detector", tmp_path / "model")
    assert_the_library_gives_predicts_boxes(tmp_path / "model", predictor, picture(scenes))


@pytest.mark.parametrize("model_type", MODELS)
def test_every_kind_gives_the_librarys_boxes_and_loss(model_type, models, scenes, tmp_path):
    name = models.get(model_type) or write_model(model_type, tmp_path)
    predictor = predictor_of(name)
    assert_the_library_gives_predicts_boxes(name[3:], predictor, picture(scenes))

    detector, views = predictor.detector, [view_of(picture(scenes), [[8, 16, 40, 32], [0, 0, 16, 64]], [2, 0])]
    batch = detector.prepare([*views, view_of(picture(scenes)[::-1].copy())])
    boxes = torch.tensor([[24, 24, 32, 16], [8, 32, 16, 64]]) / 64
    labels = [{"class_labels": torch.tensor([2, 0])[:count], "boxes": boxes[:count]} for count in (2, 0)]
    torch.manual_seed(0)
    expected = detector.network.train()(batch[0], labels=labels).loss
    torch.manual_seed(0)
    terms = detector.loss_sums(batch).normalised()
    assert min(terms.values()) > 0 and sum(terms.values()).item() == pytest.approx(expected.item(), rel=1e-4)
    empty = detector.loss_sums(detector.prepare([view_of(picture(scenes, 100, 40))] * 2)).terms
    assert empty.keys() == terms.keys() and 0 < empty["loss_cls"] < 1e4


def test_the_onnx_check_takes_queries_in_any_order_but_no_other_values(models):
    graph = started(models["rt_detr"]).twin().graph()
    images = 255 * torch.rand(2, 3, 64, 64)
    expected = graph(images)
    actual = [tensor.numpy() for tensor in (*expected[:3], expected[3].flip(1), expected[4].flip(1))]
    assert all(np.allclose(*pair, atol=1e-5) for pair in graph.comparable(images, actual, expected))
    moved = [*expected[:3], expected[3] + 1, expected[4]]
    assert not all(np.allclose(*pair, atol=1e-5) for pair in graph.comparable(images, actual, moved))


def test_a_wide_image_is_stretched_as_the_processor_does(models, scenes):
    """The processor rounds the stretched pixels to whole numbers."""
    name = models["rt_detr"]
    assert_the_library_gives_predicts_boxes(name[3:], predictor_of(name), picture(scenes, 64, 32), tolerance=2e-3)


def test_a_processor_that_pads_to_a_square_is_followed(scenes, tmp_path):
    sizes = {"size": {"max_height": 64, "max_width": 64}, "do_pad": True, "pad_size": {"height": 64, "width": 64}}
    name, pixels = write_model("rt_detr", tmp_path, processor=sizes), picture(scenes, 64, 40)
    detector = started(name).twin()
    (wide,), (square,) = (
        detector.find_boxes(detector.prepare([view_of(image)]))
        for image in (pixels, np.pad(pixels, [(0, 24), (0, 0), (0, 0)]))
    )
    torch.testing.assert_close(wide.bboxes, square.bboxes)


@pytest.mark.parametrize("model_type", ["detr", "rt_detr"])
def test_a_neighbours_padding_does_not_reach_the_network(models, scenes, model_type):
    detector, views = started(models[model_type]), [view_of(picture(scenes, 64, 32)), view_of(picture(scenes, 32, 64))]
    images, samples = detector.prepare(views)
    inputs, frames = detector.sizing.inputs(images, [sample.img_shape for sample in samples])
    assert frames.tolist() == [[64, 32, 64, 32], [32, 64, 32, 64]]
    if model_type == "detr":
        assert inputs["pixel_mask"].sum((1, 2)).tolist() == [64 * 32] * 2 and inputs["pixel_mask"][0, :32].all()
    else:
        together, alone = detector.twin().find_boxes((images, samples)), detect(detector.twin(), [views[:1]])
        torch.testing.assert_close(together[0].scores[:5], alone[0].scores[:5])


@pytest.mark.parametrize("model_type", ["detr", "d_fine"])
def test_classes_of_the_same_name_keep_their_rows(models, model_type):
    before, after = (started(models[model_type], names).network.state_dict() for names in (NAMES, ["new", "crane"]))
    grown = [key for key in before if before[key].shape != after[key].shape]
    assert any("denoising" in key for key in grown) == (model_type != "detr")
    for key in before:
        if key not in grown:
            assert torch.equal(after[key], before[key])
        else:  # and then the background's, or the padding's, if there is one
            assert torch.equal(after[key][1:], before[key][[2, *range(4, len(before[key]))]])


def test_heads_that_the_config_ties_and_the_file_does_not_stay_apart(scenes, tmp_path):
    name = write_model("deformable_detr", tmp_path / "model")
    tensors = load_file(tmp_path / "model/model.safetensors")
    tensors |= {f"class_embed.1.{part}": tensors[f"class_embed.0.{part}"] * 2 for part in ("weight", "bias")}
    save_file(tensors, tmp_path / "model/model.safetensors")
    network = started(name).network
    assert torch.equal(network.class_embed[1].weight, 2 * network.class_embed[0].weight)
    assert network.bbox_embed[1].layers[0].weight is network.model.decoder.bbox_embed[1].layers[0].weight
    mmconsistent.export(name, "detector", tmp_path / "exported")
    assert_the_library_gives_predicts_boxes(tmp_path / "exported", predictor_of(name), picture(scenes))


def test_gaps_are_dropped_and_repeated_names_are_numbered(tmp_path):
    name = write_model("detr", tmp_path, ["N/A", "crane", "N/A", "crane"])
    detector, saved = started(name), load_file(tmp_path / "model.safetensors")
    assert detector.classes == ("crane", "crane (2)")
    assert torch.equal(
        detector.network.class_labels_classifier.weight, saved["class_labels_classifier.weight"][[1, 3, 4]]
    )


def test_cocos_unused_ids_are_no_classes_even_where_they_have_names():
    names = dict.fromkeys(range(91), "hat") | {1: "person", 90: "toothbrush"}
    assert list(huggingface._trained_labels(names))[10:12] == [11, 13] and len(huggingface._trained_labels(names)) == 80
    assert len(huggingface._trained_labels(names | {1: "cap"})) == 91


def test_a_folder_starts_a_run_and_teaches_another_detector(models, scenes, tmp_path):
    other = write_model("detr", tmp_path / "other", list("9876543210"))
    runner = runner_of(models["detr"], scenes, tmp_path / "init", init=other)
    runner.load_or_resume()
    expected = load_file(tmp_path / "other/model.safetensors")["class_labels_classifier.weight"]
    assert torch.equal(runner.model.teacher.class_labels_classifier.weight, expected[[*range(9, -1, -1), 10]])

    runner = runner_of(None, scenes, tmp_path / "taught", {"model.teacher": {"type": "FrozenTeacher", "file": other}})
    runner.model.begin_stage(runner.data, resumed=False)
    assert_pseudo_boxes_change_the_gradient(runner)


def test_outputs_that_are_not_finite_give_a_loss_that_the_runner_skips(models, scenes):
    detector = started(models["detr"])
    detector.network.bbox_predictor.layers[0].bias.data.fill_(torch.nan)
    loss = sum(detector.loss_sums(detector.prepare([view_of(picture(scenes), [[8, 8, 40, 40]], [1])])).terms.values())
    assert loss.isnan() and loss.requires_grad


def test_a_config_cannot_fetch_code_or_a_backbone(models):
    settings = huggingface.TransformersDetector.open(models["detr"]).settings
    config = json.loads(settings["config"])
    remote = {"auto_map": {"AutoModelForObjectDetection": "own.Model"}, "attn_implementation": "own/kernel"}
    built = started(models["detr"], config=json.dumps(config | remote)).network.config
    assert not hasattr(built, "auto_map") and built._attn_implementation == "sdpa"
    changes = {
        "fetch its backbone from 'hf-hub": {"backbone_config": config["backbone_config"] | {"backbone": "hf-hub:a/b"}},
        "fetch its backbone from 'a/b": {"backbone_config": None, "backbone": "a/b"},
        "not one of these detectors": {"model_type": "bert"},
    }
    for message, change in changes.items():
        with pytest.raises(UserError, match=message):
            huggingface.TransformersDetector.screen(settings | {"config": json.dumps(config | change)})


def test_what_is_no_whole_detector_is_refused(models, tmp_path):
    folder = shutil.copytree(models["detr"][3:], tmp_path / "model")
    weights = folder / "model.safetensors"
    save_file({key: value for key, value in load_file(weights).items() if "bbox" not in key}, weights)
    with pytest.raises(UserError, match="not a whole box detector"):
        open_model(f"hf:{folder}")
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(UserError, match="does not open"):
        open_model(f"hf:{folder}")
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        open_model(f"hf:{folder}")
    with pytest.raises(UserError, match="is no folder"):
        open_model(f"hf:{tmp_path / 'missing'}")


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r'pip install "\.\[transformers\]"'):
        open_model("hf:facebook/detr-resnet-50")
