"""Finding the likely faults among a set's labels."""
