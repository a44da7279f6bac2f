"""Deterministic arithmetic, hashed random numbers and LLVM intrinsics."""
