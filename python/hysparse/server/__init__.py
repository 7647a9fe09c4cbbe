"""The HTTP server. A protocol turns a request into a conversation, and the service turns that into events."""
