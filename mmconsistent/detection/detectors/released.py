"""The checkpoints that Consistent-Teacher's authors released, as our FAM-3D detector.

Their ResNet-50 has torchvision's names, as timm's does, and their FPN is MMDetection's, as ours is.
"""

from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.detectors.base import ForeignModel, Weights
from mmconsistent.detection.detectors.mmdetection.files import literal_settings
from mmconsistent.detection.detectors.mmdetection.opening import class_names, read_detector_file
from mmconsistent.engine.config import nested_dicts, plain, read_config
from mmconsistent.errors import UserError

RENAMED = {
    "backbone.": "backbone.model.",
    "bbox_head.cls_convs.": "bbox_head.cls_tower.",
    "bbox_head.reg_convs.": "bbox_head.reg_tower.",
    "bbox_head.tood_cls.": "bbox_head.cls_out.",
    "bbox_head.tood_reg.": "bbox_head.reg_out.",
    "bbox_head.scales.": "bbox_head.level_scale.",
    "bbox_head.pyramid_mapping_module.0.": "bbox_head.reduce.",
    "bbox_head.reg_offset_module.": "bbox_head.spatial_offset.",
    "bbox_head.pyramid_offset.": "bbox_head.scale_offset.",
}
# The order of their VOC recipe, for a file that was published without its meta.
VOC_CLASSES = (
    *("train", "car", "cat", "chair", "person", "diningtable", "sofa", "horse", "bicycle", "bird"),
    *("cow", "aeroplane", "tvmonitor", "bottle", "pottedplant", "boat", "sheep", "bus", "motorbike", "dog"),
)


def open_released(name: str) -> ForeignModel | None:
    """The teacher, which is the model that they score."""
    stored = read_detector_file(name)
    if stored is None or not {"bbox_head.pyramid_offset.bias", "bbox_head.tood_cls.bias"} <= stored.tensors.keys():
        return None
    for part in nested_dicts(literal_settings(stored.meta.get("config", "")).get("model")):
        if part.get("type") == "FAM3DHead" and (part.get("anchor_type") != "anchor_based" or part.get("use_atan")):
            raise UserError(
                f"{name} is from an earlier recipe of Consistent-Teacher's, which reads the same tensors as other "
                "boxes. Only heads with anchor_type='anchor_based', and without use_atan, open here."
            )
    count = len(stored.tensors["bbox_head.tood_cls.bias"])
    classes = VOC_CLASSES if count == len(VOC_CLASSES) and not stored.class_names else class_names(stored, count)
    recipe = read_config("consistent_teacher_voc" if classes == VOC_CLASSES else "consistent_teacher_coco10")
    tensors = {_our_name(key): tensor for key, tensor in stored.tensors.items()}
    return ForeignModel(plain(recipe.model.detector), Weights(tensors, classes), Framing.of(recipe.data))


def _our_name(key: str) -> str:
    return next((ours + key.removeprefix(theirs) for theirs, ours in RENAMED.items() if key.startswith(theirs)), key)
