# COCO 10% with what helps on small data sets. Not yet run at full scale.
_base_ = "_base_/consistent_teacher.py"

model = dict(
    detector=dict(bbox_head=dict(padding="border")),
    pseudo_filter=dict(type="CountThreshold", memory_steps=600),  # long enough to meet the rare classes
    close_up=dict(zoom=1.75, below=32),
    ignore_above=0.5,
    mixup=True,
    mosaic_weight=0.5,
)
