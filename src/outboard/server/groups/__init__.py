"""Process groups: NCCL on GPUs, and Gloo on a CPU server."""
