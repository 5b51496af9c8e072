"""The Triton side: model configurations, the models themselves, and the launcher. Nothing here imports torch."""
