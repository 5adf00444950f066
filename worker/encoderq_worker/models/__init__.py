"""Models as their own files describe them. Nothing here knows how or where a model runs."""
