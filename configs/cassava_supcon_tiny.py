# SupCon on a CPU, after a cross-entropy warm-up. The encoder takes as many steps as in cassava_ce_tiny.
_base_ = "_base_/cassava_tiny.py"
custom_imports = dict(imports=["mmconsistent.contrastive"])

model = dict(type="ContrastiveClassifier", method=dict(type="SupCon", temperature=0.1))
optim_wrapper = dict(lr_factors=dict(backbone=0.2))
stages = dict(
    warmup=dict(epochs=0.5, model=dict(objective="warmup"), evaluate=False),
    supcon=dict(epochs=1.5, model=dict(objective="contrast"), evaluate=False),
    classifier=_base_._classifier,
)
