"""Megatron, hosted: ms-swift builds the model and takes the steps; our loop decides all else."""
