"""Turns kernels into shared libraries, for a wheel or a checkout. An install never imports it.

`frontend` makes LLVM IR with Numba, `backend` makes machine code for one CPU, and `linking` makes a
library. `store` keeps each result under its `fingerprint`, and imports Numba only if one is absent.
"""
