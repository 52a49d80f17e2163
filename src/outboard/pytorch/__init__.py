"""All that the device and the server assume of PyTorch, beyond its public interface."""
