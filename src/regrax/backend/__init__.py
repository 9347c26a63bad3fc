"""The array operations that let one kernel run on NumPy arrays, JAX arrays and tracers."""
