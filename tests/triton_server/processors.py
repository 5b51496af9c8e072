"""A logits post-processor for the engine's process to import."""


def count_up(logits, token_ids):
    logits[..., token_ids[-1] % 100 + 101] += 1000
