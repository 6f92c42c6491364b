"""The compiler front end, threads, vectors and random numbers that kernels stand on."""
