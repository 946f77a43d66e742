# VOC07 labelled and VOC12 unlabelled, scored on VOC07 test with COCO's metric. Not run at full scale.
_base_ = "_base_/consistent_teacher.py"

data = dict(
    root="data/VOCdevkit",
    train=dict(labels="VOC2007/ImageSets/Main/trainval.txt", images="VOC2007/JPEGImages"),
    unlabeled=dict(labels="VOC2012/ImageSets/Main/trainval.txt", images="VOC2012/JPEGImages"),
    val=dict(labels="VOC2007/ImageSets/Main/test.txt", images="VOC2007/JPEGImages"),
    percent=100,
    image_size=1000,
    short_side=600,
)
batches = dict(views=dict(long_side=1000, short_side=(480, 800)))
model = dict(detector=dict(backbone=dict(frozen_norm_affine=True)), unlabeled=dict(start_step=1000))
train_cfg = dict(max_iters=72_000)
