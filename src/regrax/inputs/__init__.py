"""What users pass, checked and turned into arrays, options and labels."""
