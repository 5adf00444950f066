"""Redis as the worker uses it: connections, streams and Lua scripts. It parses no request."""
