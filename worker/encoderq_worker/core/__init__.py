"""Settings, errors, types, logging, threads and processes, which every other layer may use."""
