# MMDetection's Faster R-CNN under the paper's data, views and schedule, with 10% of COCO's labels.
# Not run at full scale, and the threshold is not tuned.
_base_ = "_base_/consistent_teacher.py"

from mmconsistent.detection.detectors.mmdetection import shipped_model  # noqa: E402

model = dict(
    detector=shipped_model("faster-rcnn_r50_fpn_1x_coco"),
    pseudo_filter=dict(type="FixedThreshold", threshold=0.7),  # a softmax's scores run high
)
