"""`fit detection` against a fine-tuned YOLO, on the same few labels."""
