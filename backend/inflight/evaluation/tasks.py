"""The two tasks: what they read, what they ask of a model, and how they score it."""

import math
from pathlib import Path
from typing import Protocol

import msgspec
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from inflight.declare import read_text
from inflight.errors import OptionError
from inflight_postprocessing import decode
from inflight_preprocessing import encode

SUMMARY_CUE = "\nTL;DR:"
_ROUGE_NAMES = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeL": "ROUGE-L"}


class Model(Protocol):
    def logits(self, tokens: list[int]) -> Tensor:
        """After each of the tokens."""

    def continuations(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        """Greedy, and without the end id."""


class Task(Protocol):
    longest: int  # the sequence length that it needs

    def score(self, model: Model) -> dict[str, float]: ...


class Perplexity:
    def __init__(self, path: Path, tokenizer: Tokenizer, length: int, count: int) -> None:
        (tokens,) = encode(tokenizer, [read_text(path)], add_special_tokens=False)
        if len(tokens) < 2:
            raise OptionError(f"{path} has {len(tokens)} tokens, and perplexity needs at least 2")
        starts = range(0, min(len(tokens) - 1, length * count), length)
        self._passages = [tokens[start : start + length] for start in starts]
        self.longest = len(self._passages[0])

    def score(self, model: Model) -> dict[str, float]:
        """Over every token of a passage but its first."""
        loss = sum(
            F.cross_entropy(model.logits(passage[:-1]), torch.tensor(passage[1:]), reduction="sum").item()
            for passage in self._passages
        )
        return {"perplexity": math.exp(loss / sum(len(passage) - 1 for passage in self._passages))}


class _Story(msgspec.Struct):
    article: str
    summary: str | None = None
    highlights: str | None = None  # CNN/DailyMail's name for the summary


class Summaries:
    def __init__(self, path: Path, tokenizer: Tokenizer, length: int, count: int, max_tokens: int) -> None:
        try:
            from rouge_score.rouge_scorer import RougeScorer
        except ImportError:
            raise OptionError("ROUGE needs the rouge-score package, which the eval extra installs") from None
        self._scorer = RougeScorer(list(_ROUGE_NAMES), use_stemmer=True)
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        (cue,) = encode(tokenizer, [SUMMARY_CUE], add_special_tokens=False)
        if (room := length - max_tokens - len(cue)) < 1:
            raise OptionError(f"--length {length} leaves no room for an article beside --summary-tokens {max_tokens}")
        lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()][:count]
        if not lines:
            raise OptionError(f"{path} is empty")
        articles, self._references = zip(*(_story(f"{path}, line {n}", line) for n, line in lines), strict=True)
        self._prompts = [tokens[:room] + cue for tokens in encode(tokenizer, list(articles))]
        self.longest = max(map(len, self._prompts)) + max_tokens

    def score(self, model: Model) -> dict[str, float]:
        """Mean F-measures, in percent."""
        texts = [decode(self._tokenizer, tokens) for tokens in model.continuations(self._prompts, self._max_tokens)]
        scores = list(map(self._scorer.score, self._references, texts))
        return {name: 100 * sum(s[key].fmeasure for s in scores) / len(scores) for key, name in _ROUGE_NAMES.items()}


def _story(where: str, line: str) -> tuple[str, str]:
    try:
        story = msgspec.json.decode(line, type=_Story)
    except msgspec.DecodeError as error:
        raise OptionError(f"{where} must be one JSON object with an article and a summary: {error}") from None
    if not (summary := story.summary or story.highlights):
        raise OptionError(f"{where} has no summary")
    return story.article, summary
