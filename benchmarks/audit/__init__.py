"""How many planted faults `audit` puts near the top of its list."""
