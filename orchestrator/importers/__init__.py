"""Turns the configs and commands of Axolotl, LLaMA-Factory and ms-swift into ours. Nothing in them is run."""
