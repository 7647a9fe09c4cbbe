"""Each protocol reads its requests into a conversation, and writes events as its replies."""
