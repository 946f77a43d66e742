"""The runner that every method shares. Importing this package alone does not import torch."""
