"""Our speed beside stock MMDetection's, measured in turn in one run. docs/speed.md has the method."""
