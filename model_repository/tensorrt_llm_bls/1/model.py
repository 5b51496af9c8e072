from inflight.triton.models.bls import TritonPythonModel  # noqa: F401
