"""Small factorisations and extended precision, without LAPACK."""
