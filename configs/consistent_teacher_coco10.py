# Consistent-Teacher with 10% of COCO's labels; the base holds every setting. Not run at full scale.
_base_ = "_base_/consistent_teacher.py"
