"""All that happens to a request outside the engine: claiming, parsing, tokenising, replying."""
