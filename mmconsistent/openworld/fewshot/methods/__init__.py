"""The few-shot methods, one to a file. Importing this package registers them."""

from mmconsistent.openworld.fewshot.methods.adm import ADM, KLMeasure
from mmconsistent.openworld.fewshot.methods.base import FewShotMethod, Sizes
from mmconsistent.openworld.fewshot.methods.baseline import BaselinePlusPlus
from mmconsistent.openworld.fewshot.methods.covamnet import CovaMNet
from mmconsistent.openworld.fewshot.methods.dn4 import DN4
from mmconsistent.openworld.fewshot.methods.prototypes import NearestClassMean, ProtoNet

__all__ = [
    "ADM",
    "DN4",
    "BaselinePlusPlus",
    "CovaMNet",
    "FewShotMethod",
    "KLMeasure",
    "NearestClassMean",
    "ProtoNet",
    "Sizes",
]
