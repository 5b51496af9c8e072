"""`inflight eval`: what a precision costs in perplexity and ROUGE."""
