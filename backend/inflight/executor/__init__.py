"""The step loop, and the ways to reach it: in this process or in one of its own."""
