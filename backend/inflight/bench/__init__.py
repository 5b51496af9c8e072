"""`inflight bench`: throughput and latency of the bare engine, and of Triton in front of it."""
