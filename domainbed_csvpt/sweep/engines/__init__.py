"""The ways to run jobs: on this machine, on Ray and on Slurm."""
