"""Chat templates: a conversation goes in, and tokens and labels come out."""
