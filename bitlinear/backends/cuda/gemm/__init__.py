"""The host side of the kernels in kernels/gemm, which take several tokens."""
