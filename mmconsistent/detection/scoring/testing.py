"""Scoring any detector on any labelled set."""

from mmengine.dist import is_main_process

from mmconsistent.data.formats import choose_source, read_detection
from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.scoring.scorer import BoxScorer
from mmconsistent.engine.checkpoint import Checkpoint, restore_model
from mmconsistent.engine.distributed import current_device
from mmconsistent.engine.evaluation import ScoringRequest
from mmconsistent.engine.interfaces import Evaluation
from mmconsistent.engine.scoring import was_trained_on
from mmconsistent.errors import UserError
from mmconsistent.scoring.box_metrics import mean_aps, objects_per_image
from mmconsistent.scoring.results import write_results


def score_detector(checkpoint: Checkpoint, request: ScoringRequest) -> Evaluation:
    path, images, split = request.path, request.images, request.split
    labelled = read_detection(path, images, split=split, missing_labels=request.missing_labels, validation=True)
    truth = labelled.upright().without_empty_boxes()
    if truth.crowd.all():
        raise UserError(f"The {len(truth)} images of {path} have no boxes, so nothing can be scored.")
    framing = Framing.of(checkpoint.meta.config["data"], checkpoint.meta.pixel_range)
    if request.image_size:
        framing = framing.resized(request.image_size)
    scorer = BoxScorer(truth, framing, rename=request.rename)
    evaluation, detections = scorer.evaluate(restore_model(checkpoint).to(current_device()))
    if (seen := was_trained_on(checkpoint, truth.paths)).any():
        evaluation.details["images_trained_on"] = int(seen.sum())
        if objects_per_image(truth)[~seen].any():
            evaluation.scores["mAP_unseen_images"] = float(mean_aps(truth, detections, ~seen[None])[0])
    if len(labelled.unlabeled):
        evaluation.details["images_without_labels"] = len(labelled.unlabeled)
    if request.out and is_main_process():
        source = choose_source(path, split, "detection")
        evaluation.details |= write_results(truth, detections, request.out, source, images)
    return evaluation
