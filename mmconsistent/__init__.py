"""Vision with few labels, on MMDetection and MMEngine."""

__version__ = "0.1.0"
