import pytest

from kvatlas import SetupError
from kvatlas_agent.config import EngineConfig
from kvatlas_agent.discovery.base import SourceError
from kvatlas_agent.discovery.file import parse_engines
from kvatlas_agent.discovery.sources import open_source

FILE = "http://gpu-1:8000\nhttp://[fd00::2]:8000\nhttps://proxy/engine-3\n"


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "\r").encode(),
        FILE.replace("\n", "/v1/ \t# café\n\n  ").encode("cp1252"),
        FILE.replace("http://", "").rstrip().encode(),
        (FILE + "HTTP://GPU-1:8000/\n").encode(),
    ],
)
def test_a_file_lists_the_same_engines_however_it_was_saved(saved):
    engines = parse_engines(saved, "http")
    assert [engine.url for engine in engines] == FILE.split()
    assert [engine.node for engine in engines] == [
        EngineConfig(url=u).node_id for u in FILE.split()
    ]


@pytest.mark.parametrize(
    "line",
    [
        "gpu-4",
        "- http://a:1",
        "http://a:1,http://b:2",
        "http://u:secret@a:1",
        "a:99999",
        "ftp://a:1",
    ],
)
def test_a_bad_line_is_named_and_not_quoted(line):
    with pytest.raises(SourceError, match=r"^line 4 is not one URL of the form http://HOST:PORT$"):
        parse_engines((FILE + line).encode(), "http")


@pytest.mark.parametrize(
    "text",
    ["engines.txt", "file:", "dns:name", "dns:a b:1", "dns:a:0", "k8s:ns/:80", "k8s:app=a:80"],
)
def test_a_source_of_no_known_form_is_refused(text):
    with pytest.raises(SetupError, match="is not of the form file:PATH"):
        open_source(text, "http")


def test_a_missing_file_is_refused_at_the_start(tmp_path):
    with pytest.raises(SetupError, match="No such file"):
        open_source(f"file:{tmp_path}/absent", "http")


def test_a_pods_ipv6_address_needs_no_brackets():
    engine = EngineConfig(url="http://127.0.0.1:8000", advertise_url="http://fd00::1:8000")
    assert engine.advertise_url == "http://[fd00::1]:8000"
