"""Classifying classes that training never saw, from a few examples of each."""
