# Mean Teacher with ASA and alignment across positions, on the tiny network.
_base_ = "ablation_gmm_tiny.py"

model = dict(detector=dict(bbox_head=dict(alignment="2d")), pseudo_filter=dict(type="FixedThreshold"))
