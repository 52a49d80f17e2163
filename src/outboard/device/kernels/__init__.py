"""Kernels in Python, for the operations that cannot be sent to the server as they are."""
