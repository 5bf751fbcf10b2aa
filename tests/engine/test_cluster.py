import os
import pickle
import signal

import dask
import pytest
from distributed import Client, LocalCluster
from support import run
from support.synthetic import files_of, written

import ckpttool
from ckpttool.engine.crc import Crc32
from ckpttool.engine.jobs import Job
from ckpttool.engine.plan import plan
from ckpttool.engine.runner import Resources


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options
    ) as workers:
        yield workers


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return written(tmp_path_factory.mktemp("cluster") / "in.pt", width=256, layers=4, with_optimizer=True)


def test_two_workers_write_the_same_bytes_though_one_is_killed(cluster, source, tmp_path):
    with Client(cluster, set_as_default=False) as client:
        victims = list(client.run(os.getpid).values())[:1]

    def kill_one(done, total):
        if done > total // 5 and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    arguments = {"tp": 2, "pp": 2, "weight_files": "bin", "memory": "512KiB"}
    ckpttool.reshard(source, tmp_path / "there", cluster=cluster.scheduler_address, progress=kill_one, **arguments)
    ckpttool.reshard(source, tmp_path / "here", **arguments)
    assert not victims
    assert files_of(tmp_path / "there") == files_of(tmp_path / "here")


def test_diff_validate_and_refusals_on_a_cluster(cluster, source, tmp_path):
    on_cluster = ("--cluster", cluster.scheduler_address)
    run("convert", source, tmp_path / "half.pt", "--dtype", "bf16", *on_cluster)
    assert run("diff", source, tmp_path / "half.pt", "--json", *on_cluster, status=1) == run(
        "diff", source, tmp_path / "half.pt", "--json", status=1
    )
    run("validate", source, *on_cluster)
    damaged = bytearray(source.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    (tmp_path / "damaged.pt").write_bytes(damaged)
    assert "CRC-32" in run("validate", tmp_path / "damaged.pt", *on_cluster, status=1).out
    assert "CRC-32" in run("convert", tmp_path / "damaged.pt", tmp_path / "out.pt", *on_cluster, status=2).err


def test_tasks_and_results_carry_no_tensor_bytes(source):
    checkpoint = ckpttool.open(source)
    tasks, *_ = plan([Job(Crc32(), [t]) for t in checkpoint.tensors().values()], Resources(), checkpoint.checksums)
    assert len(pickle.dumps([(task, task.run()) for task in tasks])) < source.stat().st_size / 500


def test_a_lost_scheduler_leaves_work_to_resume(source, tmp_path, monkeypatch):
    monkeypatch.setattr("ckpttool.engine.cluster._CONNECT_SECONDS", 3)
    monkeypatch.setitem(dask.config.config["distributed"]["comm"]["timeouts"], "connect", "3s")
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0", "processes": False}
    with LocalCluster(n_workers=1, threads_per_worker=1, worker_dashboard_address="127.0.0.1:0", **options) as doomed:

        def lose_it(done, total):
            doomed.sync(doomed.scheduler.close)

        with pytest.raises(ckpttool.CkptError, match="went away"):
            ckpttool.convert(
                source,
                tmp_path / "out.pt",
                cluster=doomed.scheduler_address,
                memory="48KiB",
                resume=True,
                progress=lose_it,
            )
    assert "resumed after" in run("convert", source, tmp_path / "out.pt", "--resume").out
