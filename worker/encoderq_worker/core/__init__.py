"""Settings, errors, types, logging and threads, which every other layer may use."""
