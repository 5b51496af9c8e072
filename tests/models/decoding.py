"""Drives a Decoder without the engine, and gives transformers' answer to the same question."""

import json
from contextlib import contextmanager
from itertools import accumulate

import torch
from safetensors.torch import load_file, save_file

from inflight.models import load_model
from inflight.ops.types import Batch
from inflight.options import EngineOptions


def load(folder, device="cpu", ops=None, **options):
    return load_model(EngineOptions(engine_dir=str(folder), **options), torch.device(device), ops)


def random_tokens(lengths, vocab_size=300):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocab_size, (length,), generator=generator).tolist() for length in lengths]


class Driver:
    """Sequences in a cache whose blocks are shuffled."""

    def __init__(self, model, sequences, room=0):
        self.model, self.sequences = model, sequences
        self.done = [0] * len(sequences)
        width = -(-max(room, *map(len, sequences)) // model.attention.block_size)
        blocks = width * len(sequences)
        self.table = torch.randperm(blocks, generator=torch.Generator().manual_seed(2)).view(-1, width).tolist()
        self.caches = [
            torch.zeros(blocks, model.attention.block_bytes, dtype=torch.uint8, device=model.ops.device)
            for _ in range(model.config.num_layers)
        ]

    def step(self, counts, outputs=None):
        """Feeds `counts[row]` more tokens of each row. Returns the hidden states, and each token's row."""
        rows = sorted(counts, key=lambda row: counts[row] > 1)
        decodes = sum(count == 1 for count in counts.values())
        places = [(row, self.done[row] + offset) for row in rows for offset in range(counts[row])]
        for row in rows:
            self.done[row] += counts[row]
        size = self.model.attention.block_size

        def tensor(values):
            return torch.tensor(values, dtype=torch.int32, device=self.model.ops.device)

        batch = Batch(
            max_decodes=decodes,
            max_chunks=len(rows) - decodes,
            max_groups=0,
            counts=tensor([decodes, len(rows) - decodes, 0]),
            token_ids=tensor([self.sequences[row][position] for row, position in places]),
            positions=tensor([position for _, position in places]),
            slots=tensor([self.table[row][position // size] * size + position % size for row, position in places]),
            rows=tensor(rows),
            query_starts=tensor([0, *accumulate(counts[row] for row in rows)]),
            seq_lens=tensor([self.done[row] for row in rows]),
            block_table=tensor(self.table),
            groups=tensor([[0, 0, 0]])[:0],
            shared_lens=tensor([0] * decodes),
            outputs=None if outputs is None else tensor(outputs),
        )
        return self.model.forward(batch, self.caches), [row for row, _ in places]


def our_logits(model, sequences, chunk=37, decodes=3):
    """Logits at every position, sequence after sequence. Prompts go in chunks, mixed with others' last tokens."""
    driver = Driver(model, sequences)
    found = [[] for _ in sequences]
    while left := {row: len(s) - driver.done[row] for row, s in enumerate(sequences) if driver.done[row] < len(s)}:
        hidden, rows = driver.step({row: max(1, min(chunk, count - decodes)) for row, count in left.items()})
        for row, logits in zip(rows, model.logits(hidden).float().cpu(), strict=True):
            found[row].append(logits)
    return torch.stack([logits for sequence in found for logits in sequence])


def reference_model(folder, dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


@torch.no_grad()
def reference_logits(model, sequences):
    return torch.cat([model(torch.tensor([s], device=model.device)).logits[0].float().cpu() for s in sequences])


def assert_matches_transformers(folder, lengths=(70, 9, 41), **options):
    model = load(folder, **options)
    sequences = random_tokens(lengths, model.config.vocab_size)
    expected = reference_logits(reference_model(folder), sequences)
    torch.testing.assert_close(our_logits(model, sequences), expected, atol=2e-4, rtol=1e-4)


def relative_error(found, expected):
    """Between logits, each less its row's mean, which no probability depends on."""
    found, expected = (x - x.mean(-1, keepdim=True) for x in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


def edit_json(path, **changes):
    """A value of ... removes its key."""
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


@contextmanager
def edited_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    yield tensors
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
