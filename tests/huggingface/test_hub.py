"""Loading by Hub id, with the real client and a mock server."""

import json
import threading
import types

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_hub_download

import jaxkv
from jaxkv import JaxkvError
from jaxkv.cli import main
from jaxkv.data.tokenization import create_tokenizer
from jaxkv.huggingface.hub import import_transformers
from tests.checkpoints.fakes import write_llama, write_tokenizer
from tests.huggingface.mock_hub import MockHub

MODEL = "owner/model"
EOS_IDS = (1, 8, 9)
WEIGHT_FILES = ("model.safetensors.index.json", "model-0.safetensors", "model-1.safetensors")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


@pytest.fixture
def remote(tmp_path):
    directory = write_tokenizer(write_llama(tmp_path / "remote", shards=2))
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS_IDS}))
    (directory / "pytorch_model.bin").write_bytes(b"not to be downloaded")
    return directory


@pytest.fixture
def hub(remote, tmp_path, monkeypatch):
    """A mock server with `remote` as the main branch of MODEL, and a client with an empty cache."""
    with MockHub(MODEL) as server:
        server.publish(remote)
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr("huggingface_hub.utils._http.time", types.SimpleNamespace(sleep=lambda _: None))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()  # a session reads the proxy settings when it is created
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.stopped.set()
        server.shutdown()
    huggingface_hub.close_session()


def publish_longer_context(hub, remote, ref="main"):
    """Publish a commit whose maximum context is 4,096 instead of 2,048."""
    return hub.publish(write_llama(remote, shards=2, max_position_embeddings=4096), ref)


def fill_cache(*names):
    """Download single files, as transformers does, which caches no listing of the repository."""
    for name in names:
        hf_hub_download(MODEL, name)


@pytest.mark.parametrize(("source", "repo_id"), [(MODEL, MODEL), ("gpt2", "openai-community/gpt2")])
def test_second_load_makes_no_request_and_is_silent(hub, remote, capfd, source, repo_id):
    hub.repo_id = repo_id
    first = jaxkv.load(source)
    assert hub.downloads == {path.name for path in remote.iterdir()} - {"pytorch_model.bin"}
    hub.requests.clear()
    capfd.readouterr()
    assert jaxkv.load(source).config == first.config
    assert (hub.requests, capfd.readouterr()) == ([], ("", ""))


def test_model_with_one_weight_file_is_downloaded(hub, tmp_path):
    hub.publish(write_tokenizer(write_llama(tmp_path / "unsharded")))
    jaxkv.load(MODEL)
    assert "model.safetensors" in hub.downloads
    hub.requests.clear()
    jaxkv.load(MODEL)
    assert hub.requests == []


def test_partial_download_is_completed_at_cached_commit(hub, remote, tmp_path):
    jaxkv.cache_size(MODEL, context=8)
    assert hub.downloads == {"config.json"}
    publish_longer_context(hub, remote)
    assert jaxkv.load(MODEL).config.max_context == 2048
    next(tmp_path.glob("cache/*/snapshots/*/model-1.safetensors")).resolve().unlink()
    assert jaxkv.load(MODEL).tokenizer.encode("hello") == [0, 5]


def test_cache_without_generation_config_is_completed(hub, remote):
    fill_cache("config.json", *WEIGHT_FILES, *TOKENIZER_FILES)
    publish_longer_context(hub, remote)
    lm = jaxkv.load(MODEL)
    assert (lm.defaults.eos_ids, lm.config.max_context) == (EOS_IDS, 2048)


@pytest.mark.parametrize("route", ["info", "tree", None])
def test_cache_without_generation_config_is_rejected_until_it_is_downloaded(hub, monkeypatch, route):
    fill_cache("config.json", *WEIGHT_FILES, *TOKENIZER_FILES)
    hub.failures[route] = "unavailable"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", route is None)
    with pytest.raises(
        JaxkvError, match=r"could not be downloaded.*generation_config\.json is not in the cache"
    ):
        jaxkv.load(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    fill_cache("generation_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", route is None)
    assert jaxkv.load(MODEL).defaults.eos_ids == EOS_IDS


def test_listed_quantization_config_is_required_offline(hub, remote, monkeypatch):
    (remote / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    hub.publish(remote)
    huggingface_hub.snapshot_download(MODEL, allow_patterns="config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(JaxkvError, match=r"hf_quant_config\.json is not in the cache"):
        jaxkv.cache_size(MODEL)


@pytest.mark.parametrize("filled_by", ["jaxkv", "transformers"])
def test_cached_tokenizer_makes_no_request(hub, filled_by):
    if filled_by == "jaxkv":
        create_tokenizer(MODEL)
    else:
        import_transformers().AutoTokenizer.from_pretrained(MODEL)
    hub.requests.clear()
    assert create_tokenizer(MODEL).encode("hello") == [0, 5]
    assert hub.requests == []


def test_tokenizer_download_does_not_move_cached_revision(hub, remote):
    fill_cache("config.json")
    publish_longer_context(hub, remote)
    assert create_tokenizer(MODEL).encode("hello") == [0, 5]
    assert jaxkv.load(MODEL).config.max_context == 2048


@pytest.mark.parametrize("ref", ["v2.0", "refs/pr/1", None], ids=["tag", "pull request", "commit"])
def test_pinned_revision_is_loaded_and_leaves_main_unchanged(hub, remote, capsys, ref):
    commit = publish_longer_context(hub, remote, ref)
    revision = ref or commit
    assert jaxkv.load(MODEL, revision=revision).config.max_context == 4096
    hub.requests.clear()
    main(["size", f"{MODEL}@{revision}", "--json"])
    assert json.loads(capsys.readouterr().out)["max_context"] == 4096
    assert create_tokenizer(f"{MODEL}@{revision}").encode("hello") == [0, 5]
    assert hub.requests == []
    assert jaxkv.load(MODEL).config.max_context == 2048


@pytest.mark.parametrize(
    ("source", "revision", "message"),
    [
        ("owner/absent", None, "no such model: owner/absent"),
        (MODEL, "v9", "has no revision 'v9'"),
        ("gpt2@v9", None, "no such model: openai-community/gpt2"),
        (MODEL, "../main", "must be a branch, a tag or a commit hash"),
        (f"{MODEL}@", None, "must be a branch, a tag or a commit hash"),
        (f"{MODEL}@main", "main", "revision applies only to a Hub id"),
        ("remote", "main", "revision applies only to a Hub id"),
    ],
)
def test_invalid_source_error_names_cause(hub, tmp_path, monkeypatch, source, revision, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(JaxkvError, match=message):
        jaxkv.load(source, revision=revision)


@pytest.mark.parametrize(
    ("route", "failure", "message"),
    [
        ("info", "gated", "accept its license"),
        ("file", "gated", "accept its license"),
        ("info", "unavailable", "could not be downloaded.*503"),
        ("info", "hanging", "could not be downloaded.*timed out"),
        ("tree", "hanging", "could not be downloaded.*timed out"),
        ("file", "hanging", "could not be downloaded.*timed out"),
    ],
)
def test_server_failure_gives_one_line_and_retry_succeeds(hub, monkeypatch, route, failure, message):
    hub.failures[route] = failure
    with monkeypatch.context() as patch:
        if failure == "hanging":
            patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
            patch.setattr("huggingface_hub.file_download._ETAG_RETRY_TIMEOUT", 0.1)
        with pytest.raises(JaxkvError, match=rf"\A.*{message}.*\Z"):
            jaxkv.load(MODEL)
    hub.failures.clear()
    assert jaxkv.load(MODEL).defaults.eos_ids == EOS_IDS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", {"model_type": "mixtral"}, "cannot run"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "is quantized"),
        ("adapter_config.json", {"peft_type": "LORA"}, f"{MODEL} is a PEFT adapter"),
    ],
)
def test_weights_of_unsupported_model_are_not_downloaded(hub, remote, name, content, message):
    (remote / name).write_text(json.dumps(content))
    hub.publish(remote)
    with pytest.raises(JaxkvError, match=message):
        jaxkv.load(MODEL)
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
