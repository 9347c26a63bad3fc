"""What users get back: immutable pytrees, with their methods and reports."""
