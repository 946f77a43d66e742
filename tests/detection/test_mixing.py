import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from mmconsistent.detection.teaching.mixing import pseudo_mixup, pseudo_mosaic
from mmconsistent.reports.run_files import read_history
from tests.helpers import quick_runner


def painted(count):
    """Image n is bright in channel n alone, inside its box of label n."""
    images, samples = torch.zeros(count, count, 32, 64), []
    for n in range(count):
        x1, y1, x2, y2 = box = [4 * n, 2 * n, 4 * n + 20, 2 * n + 10]
        images[n, n, y1:y2, x1:x2] = 1
        instances = InstanceData(bboxes=torch.tensor([box]).float(), labels=torch.tensor([n]))
        samples.append(DetDataSample(gt_instances=instances, ignored_instances=instances.clone()))
    return images, samples


@pytest.mark.parametrize("count", [2, 3, 4, 5])
@pytest.mark.parametrize(("mix", "brightness", "copies"), [(pseudo_mixup, 0.5, 2), (pseudo_mosaic, 1, 1)])
def test_boxes_follow_their_pixels(mix, brightness, copies, count):
    images, samples = mix(painted(count))
    for image, sample in zip(images, samples, strict=True):
        expected = torch.zeros_like(image)
        for (x1, y1, x2, y2), label in zip(sample.gt_instances.bboxes.long(), sample.gt_instances.labels, strict=True):
            expected[label, y1:y2, x1:x2] = brightness
        assert torch.equal(image, expected)
        assert torch.equal(sample.ignored_instances.bboxes, sample.gt_instances.bboxes)
    assert sum(len(sample.gt_instances) for sample in samples) == copies * count


def test_mixup_replaces_the_unlabelled_loss_and_the_mosaic_adds_to_it(scenes, tmp_path):
    losses = []
    for number, settings in enumerate([{}, {"model.mixup": True}, {"model.mosaic_weight": 0.5}]):
        one_step = {"train_cfg.max_iters": 1, "model.unlabeled.start_step": 0, "evaluator.probe_images": 0}
        runner = quick_runner(scenes, tmp_path / str(number), one_step | settings)
        runner._write_results = lambda: None
        runner.train()
        losses.append(read_history(runner.folder.path)[0]["train"])
    plain, mixed, with_mosaic = losses
    assert plain["sup_loss_cls"] == mixed["sup_loss_cls"] == with_mosaic["sup_loss_cls"]
    assert mixed["unsup_loss_cls"] != plain["unsup_loss_cls"] < with_mosaic["unsup_loss_cls"]


def test_a_lone_image_is_not_blended_with_itself():
    batch = torch.rand(1, 3, 8, 8), [DetDataSample()]
    assert pseudo_mixup(batch) is batch
