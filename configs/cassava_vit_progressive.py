# cassava_vit, enlarged from 384 to 448 to 512 px during the run. Not run at full scale.
_base_ = "cassava_vit.py"

data = dict(image_size=512)
stages = dict(
    _delete_=True,
    small=dict(epochs=2, model=dict(encoder="partial"), batches=dict(image_size=384), evaluate=False),
    medium=dict(epochs=2, model=dict(encoder="partial"), batches=dict(image_size=448), evaluate=False),
    finetune=dict(epochs=6, model=dict(encoder="partial")),
)
