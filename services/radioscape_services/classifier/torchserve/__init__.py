"""Inference on a TorchServe server, as an alternative to the classifier's own process."""
