"""Annotation formats, checks, splits, samplers and image reading. Nothing here imports torch."""
