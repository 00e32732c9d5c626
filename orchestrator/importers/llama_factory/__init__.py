"""LLaMA-Factory's keys and defaults, as of August 2026."""
