# Mean Teacher with ASA and alignment across positions and levels, on the tiny network.
_base_ = "ablation_gmm_tiny.py"

model = dict(pseudo_filter=dict(type="FixedThreshold"))
