"""Slurm and PBS: allocations, site profiles, job scripts and the queue."""
