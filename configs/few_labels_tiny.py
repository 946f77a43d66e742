# For CPUs. DINOv2 stays frozen and sees few different views, so that its maps are computed once and stored.
_base_ = "_base_/few_labels.py"

_vit = dict(type="TimmBackbone", name="vit_small_patch14_dinov2.lvd142m")
_edges = dict(type="TimmBackbone", name="mobilenetv3_large_100.ra_in1k", strides=(4, 8))
data = dict(scouting=dict(images=1500, backbone=dict(type="TimmBackbone", name="mobilenetv3_large_100.ra_in1k")))
model = dict(
    other_detectors=dict(
        vit=dict(
            backbone=dict(type="FrozenBackbones", backbones=[_vit, _edges]),
            neck=dict(type="ViTPyramid", out_channels=64, width=128, blocks=3, dropout=0.2, detail_strides=(4, 8)),
            refiner=dict(crops=2),
            mosaic=0.7,
        )
    )
)

_as_stored = dict(flip=0.0, colour=False, warps=())  # the view that the teacher has seen
stages = dict(
    vit=dict(
        steps=500,
        model=dict(student="vit", unlabeled=dict(weight=0.0)),
        batches=dict(labeled=16, unlabeled=0, labeled_views=320),
    ),
    vit_again=dict(
        steps=200,
        model=dict(student="vit"),
        optim_wrapper=dict(optimizer=dict(lr=1e-3)),
        batches=dict(labeled=8, unlabeled=8, labeled_views=320, strong_view=_as_stored),
    ),
    main=dict(
        steps=1500, model=dict(teacher=dict(type="FrozenTeacher", student="vit")), batches=dict(labeled=2, unlabeled=6)
    ),
)
train_cfg = dict(val_interval=2200, checkpoint_interval=300)
