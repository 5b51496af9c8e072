"""Quantized weights and KV scales: made at load, or read as other tools store them."""
