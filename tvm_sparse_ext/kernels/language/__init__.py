"""What kernels are written in: statements, primitives, and their CPU and GPU forms."""
