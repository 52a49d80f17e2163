"""A run: what runs, on which machine, and who gives it its GPUs. `task.py` has the model."""
