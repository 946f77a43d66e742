"""Few-shot learning on Omniglot, and discovery on any class folders."""
