"""Models: one decoder over the ops, and the loading of Hugging Face checkpoints into it."""

from inflight.models.decoder import Decoder
from inflight.models.loader import load_model

__all__ = ["Decoder", "load_model"]
