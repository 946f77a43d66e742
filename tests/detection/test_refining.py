import numpy as np
import onnx
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch.nn.functional import avg_pool2d
from torchvision.ops import box_iou

from mmconsistent.detection import BoxRefiner
from mmconsistent.detection.detectors.box_context import BoxContext
from mmconsistent.detection.detectors.kinds import build_detector
from mmconsistent.detection.detectors.map_mosaic import map_mosaics
from mmconsistent.engine.onnx_file import write_onnx
from mmconsistent.errors import UserError
from mmconsistent.inference import quantising
from tests.helpers import SHRUNK

RESNET = {"type": "TimmBackbone", "name": "resnet18", "weights": None, "timm_args": SHRUNK["resnet18"]}
DETECTOR = {
    "type": "RefinedDetector",
    "backbone": RESNET,
    "neck": {"type": "FPN", "out_channels": 8, "num_outs": 3},
    "bbox_head": {
        "type": "FAM3DHead",
        "feat_channels": 8,
        "norm_groups": 2,
        "stacked_convs": 1,
        "strides": (8, 16, 32),
    },
    "refiner": {"type": "BoxRefiner", "backbone": RESNET, "crop_size": 16, "width": 8},
    "mosaic": 0.5,
    "test_cfg": {"score_thr": 0.001, "max_per_img": 10},
}


def painted(boxes, size=(64, 96), value=1.0):
    image = torch.zeros(3, *size)
    for left, top, right, bottom in boxes.int().tolist():
        image[:, top:bottom, left:right] = value
    return image


def sample_of(boxes, label=0, size=(64, 96), **metainfo):
    instances = InstanceData(bboxes=boxes, labels=torch.full((len(boxes),), label))
    return DetDataSample(metainfo={"pad_shape": size, "batch_input_shape": size, **metainfo}, gt_instances=instances)


def refiner_for(**settings):
    return BoxRefiner(RESNET, num_classes=2, map_channels=[6], width=8, **settings)


@pytest.mark.parametrize("shown_in", ["pixels", "maps"])
def test_the_refiner_learns_to_place_and_score_loose_boxes_on_objects_that_it_has_not_seen(shown_in):
    def inputs(*boxes):
        images = torch.stack([painted(own, value=3.0) for own in boxes])
        maps = avg_pool2d(torch.cat([images, 3 - images], 1), 4)
        return images * (shown_in == "pixels"), [maps * (shown_in == "maps")]

    torch.manual_seed(0)
    refiner = refiner_for(crop_size=32, crops=16)
    known, new = torch.tensor([[20.0, 10, 50, 40]]), torch.tensor([[50.0, 20, 70, 56]])
    optimiser = torch.optim.Adam(refiner.parameters(), 0.01)
    for _ in range(80):
        optimiser.zero_grad()
        sum(refiner.losses(*inputs(known), [sample_of(known, label=1).gt_instances]).values()).backward()
        optimiser.step()
    loose = new + torch.tensor([[3.0, -5, 4, -3], [-4, 4, -1, 5], [-45, 0, -45, 0]])
    at = torch.tensor([1, 1, 1]), torch.arange(3)
    refined, logits = refiner.eval()(*inputs(known, new), torch.stack([loose, loose]), at)
    assert torch.equal(refined[0], loose)
    assert box_iou(loose, new).max() < 0.65
    assert box_iou(refined[1, :2], new).min() > 0.8
    assert (logits > 0).tolist() == [[False, True], [False, True], [False, False]]


def test_any_number_of_boxes_is_refined_in_passes_of_a_few_sizes_with_the_same_result(monkeypatch):
    torch.manual_seed(0)
    refiner, passes, rows = refiner_for(crop_size=16).eval(), set(), set()
    refiner.sides_out.weight.data.normal_(std=0.3)
    corners = 50 * torch.rand(2, 500, 2)
    inputs = torch.randn(2, 3, 64, 96), [torch.randn(2, 6, 4, 6)], torch.cat([corners, corners + 12], 2)
    places = [(torch.arange(count) % 2, torch.arange(count) // 2) for count in (1, 5, 13, 21, 35, 43, 70)]
    with monkeypatch.context() as as_exported:
        as_exported.setattr(torch.jit, "is_tracing", lambda: True)
        at_once = [refiner(*inputs, at) for at in places]
    refiner.backbone.register_forward_pre_hook(lambda _, given: passes.add(len(given[0])))
    refiner.context.register_forward_pre_hook(lambda _, given: rows.add(given[1].shape[1]))
    torch.testing.assert_close([refiner(*inputs, at) for at in places], at_once, atol=1e-3, rtol=0)
    assert passes == {8, 16, 24, 32}
    assert max(rows) == 40  # of the 500


def test_the_context_of_a_box_outlines_the_cells_that_are_like_its_core():
    maps = torch.zeros(1, 2, 12, 16)
    maps[:, 0], maps[:, 1, 2:6, 4:12] = 1, 5
    context = BoxContext([2], places=torch.tensor([-0.75, -0.25, 0.25, 0.75]))
    likeness = context(context.describe([maps]), torch.tensor([[[8.0, 4]]]), torch.tensor([[[8.0, 4]]]))[0, 0, -1]
    inside = torch.zeros(4, 4, dtype=torch.bool)
    inside[1:3, 1:3] = True
    assert torch.equal(likeness > 0, inside)


def test_a_crop_size_that_the_strides_do_not_divide_is_refused():
    with pytest.raises(UserError, match="multiple of 16"):
        refiner_for(crop_size=40)


@pytest.mark.parametrize(("count", "is_pseudo", "learns"), [(1, False, True), (1, True, False), (0, False, False)])
def test_the_refiner_learns_from_labelled_boxes_alone(count, is_pseudo, learns):
    detector, boxes = build_detector(DETECTOR, "ab"), torch.tensor([[20.0, 10, 50, 40]])[:count]
    samples = [sample_of(boxes, has_pseudo_boxes=is_pseudo), sample_of(boxes[:0], has_pseudo_boxes=is_pseudo)]
    detector.network.mosaic = 0
    terms = detector.loss_sums((torch.stack([painted(boxes)] * 2), samples)).terms
    assert [terms[name].item() > 0 for name in BoxRefiner.LOSSES] == [learns] * 2
    assert all(term.isfinite() for term in terms.values())


@pytest.mark.parametrize("seed", range(8))
def test_a_mosaics_boxes_lie_on_their_objects_in_every_map(seed):
    torch.manual_seed(seed)
    boxes = [torch.tensor([[8.0, 16, 40, 48]]), torch.tensor([[56.0, 8, 88, 32]])] * 3
    images = torch.stack([painted(own, value=label + 1) for label, own in enumerate(boxes)])
    samples = [sample_of(own, label) for label, own in enumerate(boxes)]
    for sample in samples:
        sample.ignored_instances = sample.gt_instances
    (fine, coarse), mixed = map_mosaics([images[..., ::8, ::8], images[..., ::16, ::16]], samples, chance=1)
    assert len(mixed) == 2
    assert torch.equal(coarse, fine[..., ::2, ::2])
    for maps, sample in zip(fine, mixed, strict=True):
        pieces = sample.ignored_instances  # however little of them is left
        drawn = [painted(box[None], value=label + 1) for box, label in zip(pieces.bboxes, pieces.labels, strict=True)]
        assert torch.equal(maps, sum(drawn, torch.zeros(3, 64, 96))[:, ::8, ::8])
        assert set(map(tuple, sample.gt_instances.bboxes.tolist())) <= set(map(tuple, pieces.bboxes.tolist()))


def test_mmdetections_predict_and_the_onnx_file_give_the_refined_boxes(tmp_path, monkeypatch):
    torch.manual_seed(0)
    detector = build_detector(DETECTOR, "ab")
    network, images = detector.network.eval().requires_grad_(False), torch.randn(2, 3, 64, 96)
    network.bbox_head.cls_out.weight.mul_(10)
    network.refiner.sides_out.weight.normal_(std=0.3)
    samples = [sample_of(torch.zeros(0, 4)) for _ in images]
    found = detector.find_boxes((images, samples))[0].bboxes
    unrefined = network.bbox_head.predict(network.extract_feat(images), samples)[0].bboxes
    assert not np.allclose(found[0], unrefined[0], atol=0.1)
    assert torch.equal(network.predict(images, samples, rescale=False)[0].pred_instances.bboxes, found)
    graph = detector.graph()
    assert "any batch and image size" in write_onnx(graph, graph.OUTPUT_AXES, 64, {}, tmp_path / "a", graph.comparable)

    monkeypatch.setattr(quantising, "NARROW", 0)
    in_int8 = " ".join(node.name for node in quantising._layers(onnx.load(tmp_path / "a").graph))
    assert "cls_tower" in in_int8
    assert "refiner/laterals" in in_int8
    assert "cls_out" not in in_int8  # a last layer, though the refiner's come after it
