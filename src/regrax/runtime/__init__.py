"""The only code that knows of devices, compilation, threads, chunks and retries."""
