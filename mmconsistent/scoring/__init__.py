"""Scores of boxes and of classes, whichever runtime gave them. This package never imports torch."""
