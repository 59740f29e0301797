"""The host side of the kernels in kernels/gemv that the planner does not choose among."""
