"""Teachers, and the way from their detections to the student's targets."""
