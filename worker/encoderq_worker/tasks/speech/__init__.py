"""From what Whisper writes for each window to a transcript that can be trusted."""
