# KCL, then TSC, on a CPU. The encoder takes as many steps as in cassava_ce_tiny.
_base_ = "_base_/cassava_tiny.py"
custom_imports = dict(imports=["mmconsistent.contrastive"])

batches = dict(views=2)
# In so short a run, a slow key encoder or a long queue would still show the untrained network.
model = dict(type="ContrastiveClassifier", method=dict(type="TSC", temperature=0.1, queue_size=256, momentum=0.9))
optim_wrapper = dict(lr_factors=dict(backbone=0.2))
stages = dict(
    kcl=dict(epochs=1, model=dict(objective="contrast"), evaluate=False),
    tsc=dict(epochs=1, model=dict(objective="targeted"), evaluate=False),
    classifier=_base_._classifier,
)
