"""Whole jobs that use several packages: the demo, fit, predict and export."""
