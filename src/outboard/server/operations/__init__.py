"""The operations that a client may name: PyTorch's, custom ones and outboard's own."""
