"""The kernels' builds, their machine code, and the sweep over real sizes."""
