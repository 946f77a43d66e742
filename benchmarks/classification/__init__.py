"""Scores of classifiers, as docs/classification.md gives them."""
