# ADM's divergence alone. Not run at full scale.
_base_ = "fewshot_adm.py"

model = dict(method=dict(type="KLMeasure"))
