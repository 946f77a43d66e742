"""Learning a few synthetic images that stand in for a whole training set."""
