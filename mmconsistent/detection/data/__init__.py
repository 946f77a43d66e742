"""The images of a detection recipe: its splits, views and batches."""
