"""Writing LLVM vector code from Python, compiling it and caching it."""
