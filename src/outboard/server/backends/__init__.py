"""What differs between a CUDA server and a CPU one."""
