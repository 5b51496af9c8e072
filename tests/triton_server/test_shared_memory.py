"""A server with the 64 MB of shared memory that Docker gives by default."""

import shutil
import subprocess
import sys

import pytest
from calls import ENTRY_MODELS, Stream, prompted, wait_until

from checkpoints import tiny_checkpoint
from inflight.triton.launcher import Address
from inflight_preprocessing import load_tokenizer
from vocabularies import byte_level_tokenizer

VOCAB_SIZE = 2**16  # a row of logits is a quarter of a megabyte
CONFINED = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m small /dev/shm && exec "$@"', "sh"]


def test_logits_that_do_not_fit_fail_their_request_alone(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*CONFINED, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces, to give the server a /dev/shm of its own")
    folder = tiny_checkpoint("llama", byte_level_tokenizer(tmp_path / "model"), vocab_size=VOCAB_SIZE, hidden_size=64)
    tokenizer, address, log = load_tokenizer(folder), Address().reserve(), tmp_path / "log"
    ports = [f"--{kind}-port={getattr(address, f'{kind}_port')}" for kind in ("http", "grpc", "metrics")]
    command = [*CONFINED, sys.executable, "-m", "inflight", "serve", folder, "--set=device=cpu", *ports]

    def logits_of(model, tokens, streamed=False):
        request = prompted(model, tokenizer, " fox" * tokens, 2, return_context_logits=True, stream=streamed)
        return stream.call(model, request)[0]["context_logits"].shape

    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            wait_until(lambda: "Ready" in log.read_text() or process.poll() is not None, 120)
            with Stream(address) as stream, Stream(address) as other:
                good = other.send("ensemble", prompted("ensemble", tokenizer, "The", 400, end_id=-1, stream=True))
                for model in ENTRY_MODELS:
                    for streamed in (False, True):
                        with pytest.raises(RuntimeError, match=r"context_logits .* 67108864 bytes.* shared memory"):
                            logits_of(model, 256, streamed)
                # These fit only in the room that the first of them leaves.
                assert [logits_of("ensemble", 160) for _ in range(3)] == [(1, 160, VOCAB_SIZE)] * 3
                assert [logits_of(model, 4) for model in ENTRY_MODELS] == [(1, 4, VOCAB_SIZE)] * 3
                assert sum(response["num_output_tokens"].item() for response in other.finish(good)) == 400
        finally:
            process.terminate()
