"""Prints tile programs as Triton source. Nothing here imports triton."""

from tdsl.codegen.triton.kernels import Source, kernel_source, module_text, print_triton

__all__ = ["Source", "kernel_source", "module_text", "print_triton"]
