#!/usr/bin/env python3
"""Starts tritonserver on a filled model repository, and returns at once. The server's log goes to this terminal."""

import argparse
import os
import sys
from pathlib import Path

from inflight.errors import InflightError
from inflight.triton.foreground import run_in_foreground
from inflight.triton.launcher import LOOPBACK, Address, Server


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model_repo", type=Path, default=Path(__file__).resolve().parent.parent / "model_repository")
    add("--tritonserver", help="default: an installed one, else the one in the nvidia-pytriton wheel")
    add("--host", default=LOOPBACK, help="the address to listen on; the server has no authentication")
    add("--http_port", type=int, default=8000)
    add("--grpc_port", type=int, default=8001)
    add("--metrics_port", type=int, default=8002)
    add("--log", action="store_true", help="write Triton's verbose log to --log-file")
    add("--log-file", type=Path, default=Path("triton_log.txt"))
    add("--foreground", action="store_true", help="stay until the server stops")
    add("--world_size", type=int, default=1, help="only 1 is supported")

    add = parser.add_argument_group(
        "accepted without effect: there is no MPI, and only busy ports stop a start"
    ).add_argument
    add("-f", "--force", action="store_true")
    for flag in ("--multi-model", "--no-mpi", "--oversubscribe", "--disable-spawn-processes"):
        add(flag, action="store_true")
    add("--tensorrt_llm_model_name")
    add("--multimodal_gpu0_cuda_mem_pool_bytes", type=int)

    arguments = parser.parse_args()
    if arguments.world_size != 1:
        parser.error(f"--world_size {arguments.world_size} is not supported: a model runs on one GPU")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    address = Address(arguments.host, arguments.http_port, arguments.grpc_port, arguments.metrics_port)
    log = ["--log-info=true", "--log-verbose=3", f"--log-file={arguments.log_file}"] if arguments.log else []
    try:
        server = Server(arguments.model_repo, address, arguments.tritonserver, log)
        if not arguments.foreground:
            if pid := os.fork():
                print(f"Starting the server. Stop it with: kill {pid}")
                return
            os.setsid()
        run_in_foreground(server)
    except InflightError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
