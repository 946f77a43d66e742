"""Metrics, diagnostics and figures of a detector."""
