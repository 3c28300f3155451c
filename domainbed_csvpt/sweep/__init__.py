"""Runs the jobs of a sweep folder: on this machine, on Ray or on Slurm."""
