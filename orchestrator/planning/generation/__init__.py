"""How a model is laid out to answer prompts, in the blind test and in `chat`."""
