"""LoRA adapters: reading them, caching them on the host and the device, and applying them in the linear layers."""
