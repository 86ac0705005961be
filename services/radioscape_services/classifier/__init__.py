"""The classifier service: converts queued spectrograms to sightings, classifies recordings and manages models."""
