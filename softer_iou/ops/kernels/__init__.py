"""The Numba loops behind the operators: NumPy arrays in and out, all (image, class) groups in one call."""
