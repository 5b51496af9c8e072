#!/usr/bin/env python3
"""Sends text to `ensemble` or `tensorrt_llm_bls`, and prints the answers."""

import argparse
import json
import sys
from collections import defaultdict

from client_common import Call, common_inputs, common_parser, index, plain_errors, print_details


def parse_arguments() -> argparse.Namespace:
    parser = common_parser(__doc__)
    parser.add_argument("-p", "--prompt", required=True, help="the text; with --batch-inputs, a JSON list of texts")
    parser.add_argument("--batch-inputs", action="store_true", help="send several prompts in one request")
    parser.add_argument("--model-name", default="ensemble")
    parser.add_argument("-o", "--output-len", type=int, default=100, help="new tokens at most")
    parser.add_argument("--stop-words", nargs="+")
    parser.add_argument("--bad-words", nargs="+")
    parser.add_argument("--embedding-bias-words", nargs="+")
    parser.add_argument("--embedding-bias-weights", nargs="+", type=float)
    parser.add_argument("--overwrite-output-text", action="store_true", help="for a server with accumulate_tokens")
    parser.add_argument("--check-outputs", action="store_true", help="fail unless the answers are --expected-outputs")
    parser.add_argument("--expected-outputs", help="the answer; with --batch-inputs, a JSON list of answers")
    return parser.parse_args()


def texts_of(argument: str, batch: bool) -> list[str]:
    texts = json.loads(argument) if batch else [argument]
    if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
        raise ValueError(f"--batch-inputs needs a JSON list of strings, not {argument}")
    return texts


def main() -> None:
    arguments = parse_arguments()
    prompts = texts_of(arguments.prompt, arguments.batch_inputs)
    own = ("top_k", "top_p", "stop_words", "bad_words", "embedding_bias_words", "embedding_bias_weights")
    values = common_inputs(arguments) | {name: getattr(arguments, name) for name in own}
    values |= {"text_input": [[p] for p in prompts], "max_tokens": arguments.output_len, "stream": arguments.streaming}

    # Each response of a beam search holds the beams from their start.
    whole = arguments.overwrite_output_text or (arguments.beam_width or 1) > 1
    live = arguments.streaming and not whole and len(prompts) == (arguments.num_return_sequences or 1) == 1
    answers: dict[tuple[int, int], str] = defaultdict(str)
    responses = []
    for response in Call(arguments, values, len(prompts)):
        responses.append(response)
        for beam, data in enumerate(response["text_output"]):
            key = index(response, "batch_index"), index(response, "sequence_index") + beam
            answers[key] = ("" if whole else answers[key]) + data.decode()
            if live:
                print(data.decode(), end="", flush=True)
    if live:
        print()
    else:
        for (row, number), text in sorted(answers.items()):
            print(f"{row} [{number}]: {text}")
    for response in responses:
        print_details(response)

    if arguments.check_outputs:
        expected = texts_of(arguments.expected_outputs or "", arguments.batch_inputs)
        if [answers[row, 0] for row in range(len(prompts))] != expected:
            sys.exit(f"error: the answers are not {expected}")


if __name__ == "__main__":
    with plain_errors():
        main()
