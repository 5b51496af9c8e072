"""The Python models. They run only inside Triton, which provides `triton_python_backend_utils`."""
