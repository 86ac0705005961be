"""The CUDA back end, in PyTorch and Triton. `radioscape.spectrum.backend` imports it on demand."""
