"""Turns the configs and commands of LLaMA-Factory and ms-swift into ours. Nothing in them is run."""
