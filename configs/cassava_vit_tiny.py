# cassava_vit for a CPU.
_base_ = "cassava_vit.py"

data = dict(image_size=128)
batches = dict(batch_size=32, micro_batches=1)
model = dict(backbone=dict(name="vit_tiny_patch16_224.augreg_in21k_ft_in1k"))
optim_wrapper = dict(optimizer=dict(lr=2e-4))
stages = dict(finetune=dict(epochs=2))
