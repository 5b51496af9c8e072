import pytest

from checkpoints import tiny_checkpoint, tiny_model


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    """Shared prefixes take their own path even where, as in these tests, they are too short for it to pay."""
    monkeypatch.setattr("inflight.scheduler.builder.MIN_SAVED_TOKENS", 0)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def reference():
    """The same model, in transformers."""
    model = tiny_model("llama").requires_grad_(False)
    model.generation_config.eos_token_id = None
    return model
