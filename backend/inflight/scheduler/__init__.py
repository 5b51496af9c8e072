"""Decides what each step computes. It deals in token counts and block ids, never in tensors."""
