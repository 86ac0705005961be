"""The Redis schema that several services share."""
