from inflight.triton.models.postprocessing import TritonPythonModel  # noqa: F401
