"""What the engine and the workflows know of contrastive pre-training. Its classifiers are used like any other."""

from mmconsistent.classification.task import ClassificationTask


class ContrastiveTask(ClassificationTask):
    name = "contrastive"


TASK = ContrastiveTask()
