# Mean Teacher with ASA, on the tiny network.
_base_ = "ablation_gmm_tiny.py"

model = dict(detector=dict(bbox_head=dict(alignment="none")), pseudo_filter=dict(type="FixedThreshold"))
