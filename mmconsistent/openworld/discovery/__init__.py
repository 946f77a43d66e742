"""Grouping unlabelled images of new classes, with the help of labelled images of other classes."""
