# COCO 10% with a DINOv2 backbone. DINOv2 has seen 142 million other images, so this is outside the standard protocol.
# Not run at full scale.
_base_ = "_base_/consistent_teacher.py"

model = dict(detector=dict(backbone=dict(name="vit_small_patch14_dinov2.lvd142m", frozen_stages=-1, norm_eval=False)))
optim_wrapper = dict(
    type="AmpOptimWrapper",
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=0.05),
    layer_decay=0.8,
    decay_norms_and_biases=False,
)
