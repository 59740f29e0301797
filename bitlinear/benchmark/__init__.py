"""Time ternary layers beside dense ones and other libraries' kernels, on the user's own device."""
