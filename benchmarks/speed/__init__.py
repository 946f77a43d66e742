"""Our speed beside stock MMDetection's, measured in turn in one run. docs/speed.md has the method."""

import mmconsistent  # noqa: F401  (first, since it lets MMDetection import without compiled mmcv)
