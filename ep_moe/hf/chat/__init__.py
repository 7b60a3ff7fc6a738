"""Chats through a model's own template: the prompt's tokens, and those that the assistant writes."""
