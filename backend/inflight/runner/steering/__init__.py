"""Sampling in which the host has a part: penalties, bans, guides, beams, and whatever is recorded about tokens."""
