"""The GEMV and GEMM behind `BitLinear.forward`: one build for every shape and format."""
