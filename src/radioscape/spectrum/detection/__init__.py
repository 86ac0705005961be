"""Burst detection in spectrograms: features, bounding boxes, measurements and labels."""
