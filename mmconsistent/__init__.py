"""Vision with few labels, on MMDetection and MMEngine."""

from mmconsistent.engine.mmcv_ops import install_stand_in

__version__ = "0.1.0"

install_stand_in()
