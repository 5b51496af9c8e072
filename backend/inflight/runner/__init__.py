"""Holds the device's state and runs the scheduler's plans."""
