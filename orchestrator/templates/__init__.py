"""Chat templates: a conversation goes in, and tokens and labels come out.

`chat_template` is the way in, and `labels` holds the rule that the other modules serve.
"""
