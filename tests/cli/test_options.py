import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.feather
import pytest

import ragbag as rb
from ragbag.cli.opening import parse_field_option, parse_storage_options


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x", ("x", None)),
        ("x:float16[10]", ("x", rb.Tensor("float16", (10,)))),
        ("x: Int8[2, None]", ("x", rb.Tensor("int8", (2, None)))),
        ("a:b/c", ("a:b/c", None)),
        ("a:b/c:list<text>", ("a:b/c", rb.List(rb.Text()))),
        ("a:text:", ("a:text", None)),
        ("in:0:float32[@in:0/shape]", ("in:0", rb.Tensor("float32", "in:0/shape"))),
    ],
)
def test_field_option(text, expected):
    assert parse_field_option(text) == expected


@pytest.mark.parametrize(
    ("options", "names"),
    [
        (["-f", "label", "-f", "x:float16[10]"], ["label", "x"]),
        (["-f", "a:b/c:text"], ["x", "label", "a:b/c"]),
        (["-f", "a:b/c:text", "--only"], ["a:b/c"]),
        (["--raw"], ["record"]),
        (["--raw", "-f", "payload:bytes"], ["payload"]),
    ],
)
def test_which_fields_are_read(ragbag, foreign, options, names):
    assert list(json.loads(ragbag("info", foreign, "--json", *options).out)["schema"]) == names


def test_defaults_fill_nulls(ragbag, tmp_path):
    table = pa.table({"fare": [15, None], "name": ["a", None]})
    pyarrow.feather.write_feather(table, path := tmp_path / "nulls.arrow")
    assert "fare" in ragbag("info", path).out
    assert "--default NAME=VALUE" in ragbag("head", path).err
    defaults = "--default", "fare=-1", "--default", "name=0"
    result = ragbag("head", path, "--json", *defaults)
    assert json.loads(result.out.splitlines()[1]) == {"fare": -1, "name": "0"}
    result = ragbag("verify", path, *defaults)
    assert result.code == 0 and "No checksums" in result.out


def test_storage_options_are_json_where_they_can_be():
    options = parse_storage_options(["anon=true", 'client_kwargs={"a": 1}', "key=AB=="])
    assert options == {"anon": True, "client_kwargs": {"a": 1}, "key": "AB=="}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["info", "{}.missing"], "no such file"),
        (["info", "{}", "-f", "nope"], "no such field"),
        (["info", "{}", "-f", "x:flaot16[10]"], "not a field type"),
        (["info", "{}", "-f", "x:flaot16"], "not a field type"),
        (["info", "{}", "-f", "x:float64[10]"], "float16"),
        (["info", "{}", "--default", "label"], "joined by '='"),
        (["info", "{}", "--default", "label=many"], "no default for"),
        (["info", "{}", "--default", "nope=1"], "no such field"),
        (["convert", "{}", "{}.csv"], ".arrow"),
        (["convert", "{}", "{}/inside.tfrecord"], "foreign.tfrecord"),
        (["head", "{}", "--plot", "{}.png"], "image"),
        (["genomics", "report", "{}"], "foreign.tfrecord"),
        (["convert", "{}", "{}.tfrecord", "--compression", "rar"], "gzip"),
    ],
)
def test_a_mistake_is_one_message(ragbag, foreign, arguments, message):
    result = ragbag(*(argument.format(foreign) for argument in arguments))
    assert result.code == 1 and not result.out
    assert message in result.err and len(result.err.splitlines()) <= 2


def test_names_and_values_stay_text(ragbag, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    nasty = "[bold]\x1b]0;title\x07\x9b2J\r\n\u202e:smile:"
    path = tmp_path / f"{nasty}.tfrecord"
    rb.write(path, [{nasty: nasty, "list": [nasty]}], describe=False)
    for arguments in (["info"], ["head"], ["head", "--json"], ["info", "-f", "nope"]):
        result = ragbag(*arguments, path)
        text = result.out + result.err
        assert "[bold]" in text and ":smile:" in text
        assert text.replace("\n", "").isprintable()
    assert ragbag("convert", path, tmp_path / f"{nasty}2.tfrecord").out[:-1].isprintable()


def test_as_a_program(foreign):
    def run(*arguments, **variables):
        command = [sys.executable, "-m", "ragbag", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)

    assert run("--version").stdout == f"ragbag {rb.__version__}\n"
    failed = run("head", foreign.with_name("naïve 数据"), PYTHONIOENCODING="ascii")
    assert failed.returncode == 1 and "no such file" in failed.stderr
    assert "Traceback" not in failed.stderr


@pytest.mark.parametrize("command", ["info", "head", "verify", "convert", "bench"])
def test_help(ragbag, command):
    assert command in ragbag("--help").out
    result = ragbag(command, "--help")
    assert result.code == 0 and "x:float16[10]" in result.out


def test_a_storage_option_that_is_text_may_still_be_quoted_or_null():
    given = ["password=1e3", 'key="007"', "profile=null", "port=22"]
    expected = {"password": "1e3", "key": "007", "profile": None, "port": 22}
    assert parse_storage_options(given) == expected
