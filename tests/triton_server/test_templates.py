"""Filling templates and writing repositories. No server runs here."""

import runpy
import shutil
import subprocess
import sys

import pytest
from calls import ROOT
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from inflight import OptionError, SamplingParams
from inflight.cli import app
from inflight.triton import template
from inflight.triton.configs import repository_files
from inflight.triton.fields import CORE_FIELDS
from inflight.triton.options import ALL_OPTIONS
from inflight.triton.repository import check_repository, read_values_file, write_repository

CORE = repository_files()["tensorrt_llm/config.pbtxt"]


def parse(config):
    """As Triton does."""
    from google.protobuf import text_format
    from tritonclient.grpc import model_config_pb2

    return text_format.Parse(config, model_config_pb2.ModelConfig())


def fill_template(*arguments):
    command = [sys.executable, ROOT / "scripts/fill_template.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def core_file(tmp_path):
    return shutil.copy(ROOT / "model_repository/tensorrt_llm/config.pbtxt", tmp_path / "config.pbtxt")


def test_the_repository_and_the_docs_match_the_declarations():
    files = runpy.run_path(str(ROOT / "scripts/generate.py"))["generated_files"]()
    stale = [str(path) for path, text in files.items() if not path.exists() or path.read_text("utf-8") != text]
    assert not stale, "run scripts/generate.py"


def test_every_option_is_a_variable_and_is_documented():
    assert template.variables("".join(repository_files().values())) == set(ALL_OPTIONS)
    docs = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("options", "migration"))
    assert [name for name in ALL_OPTIONS if f"| `{name}` |" not in docs] == []


def test_every_sampling_parameter_is_an_input():
    assert {field.param for field in CORE_FIELDS.values()} - {None} == set(SamplingParams.__struct_fields__)


def test_templates_parse_with_defaults_and_never_use_the_dynamic_batcher():
    configs = [parse(template.fill(text, {})) for name, text in repository_files().items() if name.endswith(".pbtxt")]
    assert [(config.max_batch_size, config.HasField("dynamic_batching")) for config in configs] == [(64, False)] * 5


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from('"\\\n#}$'), min_size=1))
def test_a_value_stays_inside_its_string(text):
    value = text + "${dtype}"
    config = template.fill(template.fill(CORE, {"engine_dir": value}), {"dtype": "float16"})
    assert parse(config).parameters["gpt_model_path"].string_value == value
    assert template.read_values(config) == {"engine_dir": value, "dtype": "float16"}


def test_a_second_fill_replaces_a_default():
    config = parse(template.fill(template.fill(CORE, {}), {"decoupled_mode": "True", "triton_max_batch_size": "4"}))
    assert (config.model_transaction_policy.decoupled, config.max_batch_size) == (True, 4)


def test_substitutions_take_escaped_and_plain_separators():
    argument = r"a:x\,y,b:s3\\://z,c:C:\d, d : e ,f:,"
    assert template.parse_substitutions(argument) == {"a": "x,y", "b": "s3://z", "c": r"C:\d", "d": "e", "f": ""}


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("engine_dri:x", "did you mean 'engine_dir'"),
        ("decoupled_mode:ture", "decoupled_mode must be true or false"),
        ("triton_max_batch_size:4 } backend", "triton_max_batch_size must be a whole number"),
        ("batching_strategy:V2", "batching_strategy must be one of"),
        ("medusa_choices:4", "medusa_choices is not supported"),
        ("logits_datatype:TYPE_BF16", "logits_datatype must be one of"),
        ("engine_dir:a,b", "expected key:value"),
    ],
)
def test_a_bad_key_or_value_is_named_and_changes_nothing(core_file, argument, cause):
    result = fill_template("-i", core_file, argument)
    assert (result.returncode, core_file.read_text()) == (1, CORE)
    assert cause in result.stderr


def test_missing_and_unapplied_keys_are_reported(core_file):
    result = fill_template(core_file, "accumulate_tokens:true,logits_datatype:TYPE_FP32,num_nodes:1")
    assert [line.split(": ")[2].split()[0] for line in result.stderr.splitlines()] == [
        "accumulate_tokens",
        "engine_dir",
    ]
    assert (parse(result.stdout).name, core_file.read_text()) == ("tensorrt_llm", CORE)


def test_files_saved_on_windows_give_the_same_result(core_file, tmp_path):
    expected = fill_template(core_file, "engine_dir:é").stdout
    core_file.write_text(CORE, "utf-8-sig", newline="\r\n")
    assert fill_template("--in_place", core_file, "engine_dir:é").returncode == 0
    assert core_file.read_bytes() == expected.encode()

    values = tmp_path / "values.yaml"
    values.write_text("# mine\ndtype: float16\ntokenizer_dir: 010\nmax_seq_len:\n", "utf-8-sig", newline="\r\n")
    assert read_values_file(values) == {"dtype": "float16", "tokenizer_dir": "010", "max_seq_len": ""}


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"- a", "option: value"), (b"dtype: [a]", "single value"), (b"a: b: c", "not valid YAML"), (b"\xff", "UTF-8")],
)
def test_a_bad_values_file_is_named(tmp_path, content, cause):
    (tmp_path / "values.yaml").write_bytes(content)
    with pytest.raises(OptionError, match=cause):
        read_values_file(tmp_path / "values.yaml")


def test_init_writes_a_filled_repository_and_keeps_an_existing_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    (tmp_path / "values.yaml").write_text("dtype: float16\nmax_seq_len: 99")
    arguments = ["init", "repo", "--model", "weights", "--values", "values.yaml", "--set", "max_seq_len=77"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    check_repository(tmp_path / "repo")
    config = (tmp_path / "repo/tensorrt_llm/config.pbtxt").read_text()
    assert parse(config).model_transaction_policy.decoupled
    assert template.read_values(config) == {
        "engine_dir": str(tmp_path / "weights"),
        "tokenizer_dir": str(tmp_path / "weights"),
        "dtype": "float16",
        "max_seq_len": "77",
        "exclude_input_in_output": "true",
    }
    assert "--force" in str(CliRunner().invoke(app, arguments).exception)
    assert CliRunner().invoke(app, [*arguments, "--force"]).exit_code == 0


def test_nothing_is_written_for_a_bad_option(tmp_path):
    with pytest.raises(OptionError, match="did you mean 'dtype'"):
        write_repository(tmp_path / "repo", "model", {"dtyp": "float16"})
    assert not (tmp_path / "repo").exists()


def test_an_unfilled_repository_is_named(tmp_path):
    with pytest.raises(OptionError, match="not a model repository"):
        check_repository(tmp_path)
    with pytest.raises(OptionError, match=r"ensemble/config\.pbtxt has no value for triton_max_batch_size"):
        check_repository(ROOT / "model_repository")
