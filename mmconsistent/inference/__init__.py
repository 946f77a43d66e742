"""What checkpoints and exported files share, from an image to its result. This package never imports torch."""
