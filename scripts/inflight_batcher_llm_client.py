#!/usr/bin/env python3
"""Sends token ids to `tensorrt_llm`, and prints the ids and the text that come back."""

import argparse
import sys
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
from client_common import Call, common_inputs, common_parser, index, plain_errors, print_details

from inflight_postprocessing import decode
from inflight_preprocessing import encode, load_tokenizer


def parse_arguments() -> argparse.Namespace:
    parser = common_parser(__doc__)
    parser.add_argument("--text", default="The capital of France is", help="the prompt, which needs --tokenizer-dir")
    parser.add_argument("--tokenizer-dir", help="a folder or a hub name")
    parser.add_argument("--tokenizer-type", help="has no effect: the type is read from the tokenizer")
    parser.add_argument("--input-tokens-csv", type=Path, help="a file whose first line holds the prompt's ids")
    parser.add_argument("--output-tokens-csv", type=Path, help="the same for the ids that --check-output expects")
    parser.add_argument("-c", "--check-output", action="store_true", help="fail unless those ids are the answer")
    parser.add_argument("--model-name", default="tensorrt_llm")
    parser.add_argument("--request-output-len", type=int, default=16, help="new tokens at most")
    parser.add_argument("--requested-outputs", nargs="+", default=[], help="ask for these beside the ids")
    parser.add_argument("--prompt-embedding-table-path", type=Path, help="a .npy file of [tasks, rows, hidden size]")
    parser.add_argument("--prompt-task-id", type=int, default=0, help="which of those tables to send")
    parser.add_argument("--stop-after-ms", type=int, default=0, help="then send the stop input")
    parser.add_argument("--stop-via-request-cancel", action="store_true", help="cancel the gRPC call instead")
    arguments = parser.parse_args()
    if not (arguments.tokenizer_dir or arguments.input_tokens_csv):
        parser.error("give --tokenizer-dir or --input-tokens-csv")
    if arguments.check_output and not arguments.output_tokens_csv:
        parser.error("--check-output needs --output-tokens-csv")
    return arguments


def read_ids(path: Path) -> list[int]:
    return [int(cell) for cell in path.read_text("utf-8-sig").partition("\n")[0].split(",")]


def send_stop(arguments: argparse.Namespace) -> None:
    list(Call(arguments, {"input_ids": [0], "input_lengths": 0, "request_output_len": 0, "stop": True}))


def main() -> None:
    arguments = parse_arguments()
    tokenizer = load_tokenizer(arguments.tokenizer_dir) if arguments.tokenizer_dir else None
    csv = arguments.input_tokens_csv
    prompt = encode(tokenizer, [arguments.text])[0] if tokenizer and not csv else read_ids(csv)
    values = common_inputs(arguments) | {
        "input_ids": prompt,
        "input_lengths": len(prompt),
        "request_output_len": arguments.request_output_len,
        "streaming": arguments.streaming,
        "runtime_top_k": arguments.top_k,
        "runtime_top_p": arguments.top_p,
    }
    if arguments.prompt_embedding_table_path:
        values["prompt_embedding_table"] = np.load(arguments.prompt_embedding_table_path)[arguments.prompt_task_id]
    outputs = {"output_ids", "sequence_length", "sequence_index", *arguments.requested_outputs}
    call = Call(arguments, values, outputs=sorted(outputs) if arguments.requested_outputs else ())
    if arguments.stop_after_ms:
        stop = call.cancel if arguments.stop_via_request_cancel else lambda: send_stop(arguments)
        timer = threading.Timer(arguments.stop_after_ms / 1000, stop)
        timer.daemon = True
        timer.start()

    answers: dict[int, list[int]] = defaultdict(list)
    for response in call:
        for beam, (ids, length) in enumerate(
            zip(response["output_ids"][0], response["sequence_length"][0], strict=True)
        ):
            number = index(response, "sequence_index") + beam
            earlier = answers[number] if (arguments.beam_width or 1) == 1 else []  # beams come whole each time
            answers[number] = earlier + ids[:length].tolist()
        print_details(response)
    for number, ids in sorted(answers.items()):
        print(f"output_ids [{number}]: {ids}")
        if tokenizer:
            print(f"text [{number}]: {decode(tokenizer, ids)}")
    if arguments.check_output and answers[0] != read_ids(arguments.output_tokens_csv):
        sys.exit(f"error: the ids are not those of {arguments.output_tokens_csv}")


if __name__ == "__main__":
    with plain_errors():
        main()
