"""Object storage and the web, against real servers on loopback."""

import functools
import http.server
import logging
import re
import threading
import uuid

import fsspec
import pytest
import torch
import torch.distributed.checkpoint
from moto.server import DomainDispatcherApplication, create_backend_app
from support import contents, run
from support.synthetic import files_of, llama, written
from werkzeug.serving import make_server

import ckpttool
from ckpttool.engine import remote, uploads
from ckpttool.engine.remote_commit import RemoteStaging


class Store:
    """moto's S3 server, with a record of requests and a hook that can fail them."""

    def __init__(self):
        self.app, self.requests, self.before = DomainDispatcherApplication(create_backend_app), [], None

    def __call__(self, environ, respond):
        request = (environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"], environ.get("HTTP_RANGE"))
        self.requests.append(request)
        if self.before and (failure := self.before(*request)):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond(failure[0], [("Content-Type", "application/xml")])
            return [f"<Error><Code>{failure[1]}</Code><Message>planned</Message></Error>".encode()]
        return self.app(environ, respond)

    def bytes_read(self):
        ranges = [re.findall(r"\d+", request[3]) for request in self.requests if request[3]]
        return sum(int(last) - int(first) + 1 for first, last in ranges)


@pytest.fixture(scope="module")
def server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = Store()
    httpd = make_server("127.0.0.1", 0, store, threaded=True)
    threading.Thread(target=httpd.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{httpd.port}")
        patch.setenv("AWS_MAX_ATTEMPTS", "1")
        patch.setattr(remote, "_FIRST_PAUSE", 0)
        patch.setattr(remote.file_system("s3"), "retries", 1)
        yield store
    httpd.shutdown()


@pytest.fixture
def store(server):
    server.before, server.fs, server.url = None, remote.file_system("s3"), f"s3://b{uuid.uuid4().hex}"
    server.fs.mkdir(server.url)
    return server


def objects(store, below=""):
    prefix = f"{store.url}/{below}".removeprefix("s3://").rstrip("/")
    return {path.removeprefix(prefix + "/"): store.fs.cat_file(path) for path in store.fs.find(prefix)}


def open_uploads(store):
    return store.fs.list_multipart_uploads(store.url.removeprefix("s3://"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return written(tmp_path_factory.mktemp("large") / "in.pt", width=512, with_optimizer=False)


def test_s3_to_s3_reshard_is_byte_identical_and_marks_completion_last(store, large, tmp_path):
    run("convert", large, f"{store.url}/model", "--to", "hf")
    store.requests.clear()
    run("reshard", f"{store.url}/model", f"{store.url}/out", "--tp", "2", "--weight-files", "bin")
    completions = [path for method, path, query, _ in store.requests if method == "POST" and "uploadId" in query]
    assert completions[-1].endswith("out/ranks.json")
    assert any("partNumber=2" in query for _, _, query, _ in store.requests)
    run("convert", large, tmp_path / "model", "--to", "hf")
    run("reshard", tmp_path / "model", tmp_path / "out", "--tp", "2", "--weight-files", "bin")
    assert objects(store, "out") == files_of(tmp_path / "out")
    assert {name.partition("/")[0] for name in objects(store)} == {"model", "out"}
    run("diff", large, f"{store.url}/out")
    run("validate", f"{store.url}/out")


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_metadata_takes_few_requests_and_a_copy_reads_once(store, tmp_path, name):
    source = written(tmp_path / name, width=128, layers=30)
    store.fs.put_file(str(source), f"{store.url}/{name}")
    for command in (["inspect"], ["validate", "--quick"]):
        remote._page.cache_clear()
        store.requests.clear()
        run(*command, f"{store.url}/{name}")
        assert len(store.requests) <= 8, store.requests
        assert store.bytes_read() < 300_000
    store.requests.clear()
    run("convert", f"{store.url}/{name}", tmp_path / "out.h5")
    assert len(store.requests) < 30
    assert store.bytes_read() < 1.1 * source.stat().st_size
    run("diff", source, tmp_path / "out.h5")


SHARDED = [
    ("hf", {"max_shard_size": "1MB"}),
    ("hf-trainer", {"dp": 2, "fsdp": "sharded"}),
    ("ranks", {"tp": 2, "pp": 2}),
    ("dcp", {"dp": 2}),
    ("deepspeed", {"dp": 2, "zero": 2}),
    ("deepspeed", {"dp": 2, "zero": 3}),
    ("megatron", {"tp": 2, "pp": 2}),
    ("megatron-dist", {"tp": 2}),
]


@pytest.mark.parametrize(("to", "layout"), SHARDED)
def test_the_metadata_of_a_folder_takes_a_few_requests_for_each_file(store, tmp_path, to, layout):
    folder, url = tmp_path / "saved", f"{store.url}/saved"
    ckpttool.reshard(llama(256, 4, with_optimizer=True), folder, to=to, allow_loss=True, sync=False, **layout)
    store.fs.put(str(folder), url, recursive=True)
    sizes = [len(data) for data in files_of(folder).values()]
    for command in (["inspect"], ["validate", "--quick"]):
        remote._page.cache_clear()
        store.requests.clear()
        printed = run(*command, url, "--json").out
        assert len(store.requests) <= 6 + 4 * len(sizes), store.requests
        assert store.bytes_read() < 0.1 * sum(sizes)
        assert printed.replace(url, "") == run(*command, folder, "--json").out.replace(str(folder), "")


def test_chunks_that_inspect_left_unopened_still_read_right(store, tmp_path):
    turned = torch.arange(24.0).reshape(4, 6).t()
    weights = {"plain.weight": turned.contiguous(), "turned.weight": turned}
    torch.distributed.checkpoint.save({"model": weights}, checkpoint_id=tmp_path / "saved", no_dist=True)
    store.fs.put(str(tmp_path / "saved"), f"{store.url}/saved", recursive=True)
    for tensor in ckpttool.inspect(f"{store.url}/saved").tensors.values():
        assert torch.equal(tensor.torch(), turned)
        assert torch.equal(tensor[1:5, 2].torch(), turned[1:5, 2])


def test_rank_files_are_opened_several_at_a_time(store, tmp_path):
    run("reshard", written(tmp_path / "in.pt"), f"{store.url}/shards", "--tp", "4")
    together = threading.Barrier(4, timeout=20)

    def wait_for_the_others(method, path, *_):
        if method == "GET" and path.endswith("model.safetensors"):
            together.wait()

    store.before = wait_for_the_others
    assert ckpttool.open(f"{store.url}/shards").layout.tp == 4
    assert not together.broken


def test_a_file_written_by_torch_needs_no_request_per_tensor(store, tmp_path):
    torch.save({f"w{n}": torch.ones(20_000 + n) for n in range(50)}, tmp_path / "in.pt")
    store.fs.put_file(str(tmp_path / "in.pt"), f"{store.url}/in.pt")
    store.requests.clear()
    opened = ckpttool.open(f"{store.url}/in.pt")
    assert len(store.requests) <= 6
    assert contents(opened) == contents(ckpttool.open(tmp_path / "in.pt"))


def test_transient_errors_are_retried(store, tmp_path):
    source, seen = written(tmp_path / "in.pt"), set()

    def fail_once(*request):
        if request[0] in ("GET", "PUT", "POST") and request not in seen:
            seen.add(request)
            return "503 Service Unavailable", "SlowDown"
        return None

    store.before = fail_once
    run("convert", source, f"{store.url}/out.safetensors")
    run("diff", source, f"{store.url}/out.safetensors")
    assert len(seen) > 3


@pytest.mark.parametrize("failing", [r"PUT .*partNumber", r"POST .*ranks.json uploadId"])
def test_a_failed_upload_is_aborted_and_the_old_checkpoint_stays(store, tmp_path, failing):
    run("reshard", written(tmp_path / "old.pt"), f"{store.url}/out", "--tp", "4")
    before = objects(store)
    store.before = lambda *request: (
        ("403 Forbidden", "AccessDenied") if re.match(failing, " ".join(request[:3])) else None
    )
    command = ("reshard", written(tmp_path / "new.pt", seed=1), f"{store.url}/out", "--tp", "2")
    assert "--force" in run(*command, status=2).err
    run(*command, "--force", status=2)
    store.before = None
    assert objects(store) == before
    assert not open_uploads(store)
    run(*command, "--force", "--check")
    assert sorted(objects(store)) == [
        "out/rank_000000/model.safetensors",
        "out/rank_000001/model.safetensors",
        "out/ranks.json",
    ]
    run("diff", tmp_path / "new.pt", f"{store.url}/out")


@pytest.mark.parametrize("protocol", ["s3", "memory"])
@pytest.mark.parametrize("then_uploaded", [False, True])
def test_a_dead_commit_is_undone_only_over_its_own_files(store, tmp_path, monkeypatch, protocol, then_uploaded):
    url, system = f"{store.url.replace('s3', protocol, 1)}/out", remote.file_system(protocol)
    old, new, newer = (written(tmp_path / f"{seed}", to="hf", seed=seed) for seed in range(3))
    run("convert", old, url, "--to", "hf")
    publish = RemoteStaging._publish

    def die_after_one_file(staging, name):
        publish(staging, name)
        patch.setattr(RemoteStaging, "clear", lambda _: None)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RemoteStaging, "_publish", die_after_one_file)
        assert "nothing was committed" in run("convert", new, url, "--to", "hf", "--force", status=130).err
    for name, data in files_of(newer).items() if then_uploaded else ():
        system.pipe_file(f"{url}/{name}", data)
    assert "--force" in run("convert", new, url, "--to", "hf", status=2).err
    run("diff", newer if then_uploaded else old, url)
    run("convert", new, url, "--to", "hf", "--force")
    run("diff", new, url)
    assert not [path for path in system.find(url.removesuffix("/out")) if "partial" in path]


def test_an_object_that_arrives_during_the_write_stays(store, tmp_path):
    source, url = written(tmp_path / "in.pt"), f"{store.url}/out"
    run("convert", source, url, "--to", "hf")
    with pytest.raises(ckpttool.RefusedError, match="appeared"):
        ckpttool.convert(source, url, to="hf", force=True, progress=lambda *_: store.fs.pipe_file(f"{url}/a", b"a"))
    assert objects(store)["out/a"] == b"a"
    assert "never modified" in run("convert", url, url.replace("s3", "s3a", 1), "--to", "hf", "--force", status=2).err


def test_a_source_that_changes_is_an_error(store, large, tmp_path):
    run("convert", large, f"{store.url}/in.safetensors")
    data = objects(store)["in.safetensors"]

    def overwrite(done, total):
        if done == total:
            store.fs.pipe_file(f"{store.url}/in.safetensors", data[:-4] + bytes(4))

    with pytest.raises(ckpttool.DamagedError, match="changed"):
        ckpttool.convert(f"{store.url}/in.safetensors", tmp_path / "out.pt", progress=overwrite)
    assert not list(tmp_path.iterdir())


def test_resume_sends_only_the_missing_parts(store, large, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ckpttool.convert(large, f"{store.url}/out.safetensors", resume=True, jobs=1, progress=interrupt)
    assert not objects(store)
    store.requests.clear()
    assert "resumed after 8.0 MiB" in run("convert", large, f"{store.url}/out.safetensors", "--resume").out
    assert not [request for request in store.requests if request[0] == "PUT" and "partNumber=1" in request[2]]
    run("diff", large, f"{store.url}/out.safetensors")


def test_part_sizes_keep_to_the_limits_of_s3():
    assert uploads.part_size("s3://b/k", 1 << 40, 1 << 30) * 10_000 >= 1 << 40
    assert uploads.part_size("s3://b/k", 1 << 30, 6 << 20) == 5 << 20
    with pytest.raises(ckpttool.RefusedError, match="--memory"):
        uploads.part_size("s3://b/k", 4 << 40, 128 << 20)


def test_run_folders_on_s3(store, tmp_path):
    for step in (9, 10, 100):
        run("convert", written(tmp_path / f"{step}.pt"), f"{store.url}/run/step_{step}.pt")
    assert run("latest", f"{store.url}/run").out.strip() == f"{store.url}/run/step_100.pt"
    run("seal", f"{store.url}/run/step_100.pt")
    run("validate", f"{store.url}/run")


def test_any_other_fsspec_storage(tmp_path):
    source, url = written(tmp_path / "in.pt", with_optimizer=True), f"memory://{uuid.uuid4().hex}"
    for _ in range(2):
        run("reshard", source, f"{url}/out", "--tp", "2", "--weight-files", "bin", "--force")
    run("diff", source, f"{url}/out")
    assert all("partial" not in path for path in fsspec.filesystem("memory").find(url))


class Ranges(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if "Range" not in self.headers or "plain" in self.path:
            return super().do_GET()
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        with open(self.translate_path(self.path), "rb") as file:
            data = file.read()
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
        self.send_header("Content-Length", str(last + 1 - first))
        self.end_headers()
        return self.wfile.write(data[first : last + 1])

    def log_message(self, *_):
        pass


def test_the_web_is_read_by_ranges(tmp_path):
    source = written(tmp_path / "in.pt", width=128)
    run("convert", source, tmp_path / "plain.pt")
    run("convert", source, tmp_path / "folder", "--to", "hf")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Ranges, directory=tmp_path)) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{httpd.server_port}"
        try:
            run("diff", source, f"{url}/in.pt")
            run("diff", source, f"{url}/folder/")
            assert "no such file" in run("inspect", f"{url}/absent.pt", status=2).err
            assert "range requests" in run("inspect", f"{url}/plain.pt", status=2).err
            assert "only be read" in run("convert", source, f"{url}/out.pt", status=2).err
        finally:
            httpd.shutdown()


@pytest.mark.network
def test_the_hub_is_read_in_place(tmp_path):
    report = run("inspect", "hf://openai-community/gpt2", "--json").json
    assert (report["format"], report["architecture"]["name"], len(report["tensors"])) == ("hf", "gpt2", 160)
    run("convert", "hf://openai-community/gpt2", tmp_path / "out.pt", "--include", "h.11.mlp.*")
    assert torch.load(tmp_path / "out.pt")["h.11.mlp.c_fc.weight"].shape == (768, 3072)
