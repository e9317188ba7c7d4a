"""Chat templates turn a conversation into a prompt."""
