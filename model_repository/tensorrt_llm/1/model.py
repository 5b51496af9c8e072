from inflight.triton.models.core import TritonPythonModel  # noqa: F401
