"""What each call would cost on an H100, read from XLA's own GPU compiler. No card is needed."""
