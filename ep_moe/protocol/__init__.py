"""OpenAI's API, without its transport: from a request's body to a prompt and its parameters, and back to a response."""
