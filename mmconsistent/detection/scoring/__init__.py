"""Metrics, diagnostics and figures of a detector."""

import sys

from mmconsistent.scoring import box_metrics, results, significance, thresholds

# These have moved to mmconsistent.scoring. The old names go once nothing imports them.
_MOVED = {"metrics": box_metrics, "results": results, "significance": significance, "thresholds": thresholds}
sys.modules.update({f"{__name__}.{name}": module for name, module in _MOVED.items()})
