"""An OpenAI-compatible endpoint: the shapes of chat completions, and the server."""
