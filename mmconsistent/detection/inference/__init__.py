"""Running a trained detector, and exporting it."""
