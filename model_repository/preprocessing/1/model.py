from inflight.triton.models.preprocessing import TritonPythonModel  # noqa: F401
