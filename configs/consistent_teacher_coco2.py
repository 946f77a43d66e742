# Consistent-Teacher with 2% of COCO's labels. Not run at full scale.
_base_ = "_base_/consistent_teacher.py"

data = dict(percent=2)
