# The cross-entropy baseline of cassava_supcon: the same split, augmentation and encoder steps. Not run at full scale.
_base_ = "_base_/cassava.py"

data = dict(hard_images=200)
lr_schedule = dict(warmup_share=0.05, cosine_floor=1 / 30)
stages = dict(finetune=dict(epochs=18))
