"""Token ids to text: whole, or as a stream whose chunks join to the same text."""

from inflight_postprocessing.stream import PROMPT_CONTEXT, StreamState, TextStream, decode

__all__ = ["PROMPT_CONTEXT", "StreamState", "TextStream", "decode"]
