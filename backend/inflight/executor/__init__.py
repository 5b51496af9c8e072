"""The step loop, and the ways to reach it: in this process or in one of its own."""

import os

# Read when torch loads. With the usual long spin, a CPU step takes several times as long whenever another process, such
# as Triton, wants one of the cores.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
