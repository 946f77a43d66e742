# Baseline++, with all four poolings, on ADM's schedule. Not run at full scale.
_base_ = "fewshot_adm.py"

model = dict(backbone=dict(timm_args=dict(pools=4)), method=dict(type="BaselinePlusPlus"))
