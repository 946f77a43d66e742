import pytest
import torch
from mmdet.models.task_modules import MaxIoUAssigner
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_overlaps
from mmengine.structures import InstanceData
from torchvision.ops import box_iou

from mmconsistent.detection import FAM3DHead, IoUAnchorHead, align_boxes
from mmconsistent.detection.boxes import decode_deltas, generalised_iou
from mmconsistent.detection.detectors.alignment import blend_levels
from mmconsistent.detection.detectors.anchor_head import match_by_iou
from mmconsistent.detection.detectors.dense_head import DenseOutputs, flatten_levels
from mmconsistent.detection.detectors.focal import focal_costs, focal_loss_sum
from mmconsistent.detection.detectors.levels import Levels, cell_grid, join
from mmconsistent.detection.detectors.postprocess import PostProcessor, best_after_nms, nms_by_class
from mmconsistent.detection.teaching.pseudo_labels import doubtful_boxes, sparse_batch_factor
from tests.detection.recorded import every_case, floats, longs, recorded

SMALL = {"num_classes": 3, "in_channels": 8, "feat_channels": 8, "norm_groups": 2}


def levels(values):
    return [floats(level).requires_grad_() for level in values]


def assert_levels(actual, expected):
    torch.testing.assert_close(list(actual), levels(expected), atol=1e-4, rtol=1e-4)


def sample_of(pad_shape, boxes, labels):
    truth = InstanceData(bboxes=floats(boxes, -1, 4), labels=longs(labels))
    return DetDataSample(metainfo={"pad_shape": pad_shape}, gt_instances=truth)


@every_case("fam3d")
def test_alignment_and_its_gradients_are_the_released_ones(case):
    inputs = {name: levels(case[name]) for name in ("deltas", "scale_offsets", "spatial_offsets")}
    box_maps = [decode_deltas(cell_grid(deltas), 8.0, deltas, dim=1) for deltas in inputs["deltas"]]
    aligned = align_boxes(box_maps, inputs["scale_offsets"], inputs["spatial_offsets"], case["strides"])
    assert_levels(box_maps, case["box_maps"])
    cells = Levels(box_maps, case["strides"])
    blended = blend_levels(cells, join(box_maps) * cells.strides, join(inputs["scale_offsets"]))
    assert_levels(cells.split(blended / cells.strides), case["expected"]["after_scale_blend"])
    assert_levels(aligned, case["expected"]["aligned"])
    if "upstream" in case:
        inputs["box_maps"] = box_maps
        total = sum((level * upstream).sum() for level, upstream in zip(aligned, levels(case["upstream"]), strict=True))
        gradients = {key[5:]: values for key, values in case["expected"].items() if key.startswith("grad_")}
        assert len(gradients) >= 3
        for name, values in gradients.items():
            assert_levels(torch.autograd.grad(total, inputs[name], retain_graph=True), values)


def test_the_whole_head_is_the_released_one():
    case = recorded("fam3d")["whole_head"]
    head = FAM3DHead(**SMALL, strides=case["strides"])
    head.load_state_dict({name: floats(values) for name, values in case["weights"].items()})
    outputs = head(levels(case["features"]))
    scores, aligned = (
        flatten_levels(levels(case["expected"][key]), width) for key, width in (("scores", 3), ("aligned", 4))
    )
    torch.testing.assert_close(outputs.logits.sigmoid(), scores, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(outputs.boxes / outputs.priors[:, 2:], aligned, atol=1e-4, rtol=1e-4)


@every_case("loss")
def test_losses_and_their_gradients_are_the_released_ones(case):
    assigner = {"type": "ASAAssigner", "iou_weight": case["iou_weight"]}
    head = FAM3DHead(**SMALL, strides=case["strides"], train_cfg={"assigner": assigner})
    layout = head([torch.zeros(1, 8, *(-(-side // stride) for side in case["batch_hw"])) for stride in case["strides"]])
    scores, boxes = levels([[image[key] for image in case["images"]] for key in ("scores", "pred_boxes")])
    samples = [sample_of(image["pad_hw"], image["gt_boxes"], image["gt_labels"]) for image in case["images"]]
    sums = head.loss_sums(DenseOutputs(scores.logit(), boxes, layout.priors, layout.level_sizes), samples)
    losses = sums.scaled(2 * sparse_batch_factor(samples) if case["branch"] == "unsup" else 1).normalised()
    sum(losses.values()).backward()
    actual = losses | {"sum_of_iou_weights": sums.normaliser, "grad_scores": scores.grad, "grad_pred_boxes": boxes.grad}
    torch.testing.assert_close(actual, {key: floats(case["expected"][key]) for key in actual}, rtol=1e-4, atol=1e-6)


def test_border_padding_keeps_coordinates_at_the_edge():
    boxes, offsets = [torch.full((1, 4, 3, 3), 150.0)], [torch.full((1, 8, 3, 3), 0.1)]
    assert align_boxes(boxes, None, offsets, [8])[0][0, 0, -1].tolist() == pytest.approx([135, 135, 121.5])
    torch.testing.assert_close(align_boxes(boxes, None, offsets, [8], padding="border"), boxes)


@pytest.mark.parametrize(
    ("alignment", "layers"),
    [("3d", {"scale_offset", "spatial_offset"}), ("2d", {"spatial_offset"}), ("none", set()), (None, set())],
)
def test_alignment_switches_leave_no_unused_parameter(alignment, layers):
    head = FAM3DHead(**SMALL, strides=(8, 16), alignment=alignment)
    losses = head.loss(
        [torch.randn(33, 8, 4, 4), torch.randn(33, 8, 2, 2)], [sample_of((32, 32), [[3, 3, 30, 30]], [1])] * 33
    )
    sum(losses.values()).backward()
    assert {name for name, _ in head.named_children() if "offset" in name} == layers
    assert all(parameter.grad is not None for parameter in head.parameters())


def test_the_assigners_class_cost_is_the_loss_that_the_cell_would_get():
    logits, labels = torch.linspace(-30, 30, 21).reshape(3, 7).T, torch.tensor([2, 0, 2, 1])
    counted = torch.ones(1, 1, dtype=torch.bool)
    losses = [[focal_loss_sum(cell[None, None], label[None, None], counted) for cell in logits] for label in labels]
    torch.testing.assert_close(focal_costs(logits, labels), torch.tensor(losses))


def test_a_saturated_logit_keeps_its_gradient():
    head, logits = FAM3DHead(**SMALL, strides=(8,)), torch.full((1, 1, 3), 200.0, requires_grad=True)
    sums = head.loss_sums(
        DenseOutputs(logits, torch.zeros(1, 1, 4), floats([[0, 0, 8]]), [1]), [sample_of((8, 8), [], [])]
    )
    sums.terms["loss_cls"].backward()
    assert logits.grad.flatten().tolist() == [0.75] * 3


def test_doubtful_boxes_are_the_rejected_detections_of_other_objects():
    boxes = floats([[0, 0, 20, 20], [2, 0, 24, 20], [40, 0, 60, 20], [70, 0, 90, 20]])
    found = InstanceData(bboxes=boxes, scores=floats([0.9, 0.4, 0.3, 0.3]), labels=longs([0, 0, 0, 1]))
    assert doubtful_boxes(found, found[:1], floats([0.25, 0.35])).bboxes.tolist() == [[40, 0, 60, 20]]


def test_ignored_cells_get_no_gradient_unless_they_are_positives():
    priors, logits = floats([[8, 8, 8], [16, 8, 8], [40, 8, 8]]), torch.zeros(1, 3, 3, requires_grad=True)
    sample = sample_of((64, 64), [[4, 4, 12, 12]], [1])
    sample.ignored_instances = InstanceData(bboxes=floats([[0, 0, 30, 30]]))
    outputs = DenseOutputs(logits, floats([[[4, 4, 12, 12]] * 3]), priors, [3])
    FAM3DHead(**SMALL, strides=(8,)).loss_sums(outputs, [sample]).terms["loss_cls"].backward()
    assert logits.grad[0].sign().tolist() == [[1, -1, 1], [0, 0, 0], [1, 1, 1]]


def test_the_baseline_head_assigns_anchors_by_iou():
    head = IoUAnchorHead(**SMALL, strides=(8,))
    torch.nn.init.zeros_(head.reg_out.weight)
    outputs = head([torch.randn(1, 8, 8, 8)])
    truth = sample_of((64, 64), [[16, 16, 48, 48]], [2]).gt_instances
    targets = head.targets(outputs, [truth], torch.ones(1, 8 * 8 * 9, dtype=torch.bool))
    ious = box_iou(outputs.boxes[0], truth.bboxes)[:, 0]  # with zero deltas the boxes are the anchors
    assert ious.max().item() == pytest.approx(1)
    assert torch.equal(targets.gt_index[0] == 0, ious >= 0.5)
    assert torch.equal(~targets.counted[0], (ious >= 0.4) & (ious < 0.5))


def random_boxes(count, seed, spread=60):
    corners, sides = torch.rand(2, count, 2, generator=torch.Generator().manual_seed(seed))
    return torch.cat([spread * corners, spread * corners + 10 + 20 * sides], 1).round()  # whole numbers make ties


@pytest.mark.parametrize("count", [0, 1, 30])
def test_anchors_are_matched_as_by_mmdetections_assigner(count):
    anchors, truth, valid = random_boxes(500, 0), random_boxes(count, 1), torch.arange(500) % 5 > 0
    truth[-1:] = truth[:1]  # two boxes claim the same anchors
    instances = InstanceData(bboxes=truth, labels=longs([0] * count))
    expected = MaxIoUAssigner(0.5, 0.4, min_pos_iou=0).assign(InstanceData(priors=anchors[valid]), instances)
    matches = match_by_iou(anchors, truth, valid)
    assert torch.equal(matches[valid], expected.gt_inds)
    assert (matches[~valid] == -1).all()


def test_giou_and_its_gradient_are_mmdetections():
    boxes, others = random_boxes(200, 0).requires_grad_(), random_boxes(200, 1)
    others[:20] = 0  # as for background
    own, stock = generalised_iou(boxes, others), bbox_overlaps(boxes, others, "giou", is_aligned=True)
    torch.testing.assert_close(*[(giou, torch.autograd.grad(giou.sum(), boxes)) for giou in (own, stock)])


@pytest.mark.parametrize("spread", [0, 10, 60])  # the closer the boxes, the more of them must be tried
def test_nms_on_the_best_candidates_keeps_what_nms_on_all_does(spread):
    boxes, scores, labels = random_boxes(600, 0, spread), torch.arange(600) * 7 % 600 / 600, torch.arange(600) % 2
    assert torch.equal(best_after_nms(boxes, scores, labels, 0.3, 8), nms_by_class(boxes, scores, labels, 0.3)[:8])


def test_nms_is_per_class_and_only_users_boxes_are_clipped():
    boxes = floats([[[-20, -20, 10, 10], [-19, -20, 10, 10], [90, 90, 99, 99]]])
    logits = floats([[[0.9, 0.01], [0.8, 0.7], [0.6, 0.01]]]).logit()
    (raw,) = PostProcessor()(logits, boxes, [3], None)
    assert raw.labels.tolist() == [0, 1, 0]
    assert raw.bboxes.min() == -20
    (given,) = PostProcessor()(
        logits, boxes, [3], [DetDataSample(metainfo={"scale_factor": (2, 2), "ori_shape": (40, 40)})]
    )
    assert given.bboxes.tolist() == [[0, 0, 5, 5]] * 2  # the third lay in the padding
