"""The public functions: each prepares its inputs, runs a kernel and wraps the result."""
