# ADM's divergence with the contrastive measure strategy. Not run at full scale.
_base_ = "fewshot_adm.py"

model = dict(method=dict(type="KLMeasure", contrastive=True))
