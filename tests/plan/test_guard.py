"""Planning changes none of the user's files, and lets no stand-in result out."""

import socket
import sqlite3
import tempfile
import threading
from contextlib import closing
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from textwrap import dedent

import pytest

TRAINED = """\
import torch
net = torch.nn.Linear(300, 300)
optimizer = torch.optim.SGD(net.parameters())
loss = net(torch.ones(8, 300)).sum()
loss.backward()
optimizer.step()
"""


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.name != "train.py")
    return {
        path: (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)
        if path.is_file()
        else None
        for path in paths
    }


@pytest.fixture
def precious(job):
    """Files from an earlier run, which must be just the same after the test."""
    (job / "runs").mkdir()
    for name in ("notes.txt", "best.keras", "model.pt", "log.csv", "data.h5", "runs/old.txt"):
        (job / name).write_text(f"the real {name}")
    with closing(sqlite3.connect(job / "trials.db")) as database, database:
        database.execute("create table trials as select 0.5 as loss")
    before = contents(job)
    yield
    assert contents(job) == before


def test_a_script_sees_its_own_changes_and_the_user_does_not(run_plan, precious):
    script = """
        import logging, os, pathlib, shutil, sqlite3, subprocess, tempfile

        with open("notes.txt", "a") as file:
            file.write(" and more")
        assert open("notes.txt").read() == "the real notes.txt and more"
        pathlib.Path("log.csv").write_text("new")
        assert pathlib.Path("log.csv").read_text() == "new"
        shutil.rmtree("runs")
        os.makedirs("runs")
        os.makedirs("fresh/inner")
        logging.basicConfig(filename="fresh/inner/train.log")
        logging.error("started")
        shutil.copy2("log.csv", "best.keras")
        shutil.move("data.h5", "runs/old.txt")
        os.replace(tempfile.mkstemp(dir=".")[1], "model.pt")
        os.chmod("notes.txt", 0o400)
        os.symlink("runs", "latest")
        os.remove("model.pt")
        for name in ("trials.db", "new.db"):
            with sqlite3.connect(name) as database:
                database.execute("create table more as select 1")
        assert sqlite3.connect("trials.db").execute("select * from trials").fetchall() == [(0.5,)]
        subprocess.run(["echo", "harmless"], check=True)
    """
    done = run_plan(script)
    assert "ended without training" in done.stderr


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("os.system('rm -r runs')", "runs a program"),
        ("os.popen('echo 0 > notes.txt').read()", "runs a program"),
        ("subprocess.run(['cp', 'log.csv', 'notes.txt'])", "runs a program"),
        ("os.posix_spawnp('touch', ['touch', 'done'], os.environ)", "runs a program"),
        ("os.truncate('notes.txt', 0)", "might change"),
        ("io.FileIO('notes.txt', 'w')", "would overwrite"),
        ("os.rename('runs', 'runs.old')", "would move"),
        ("mp.get_context('spawn').Process(target=print).start()", "another Python process"),
        ("mp.get_context('fork').Pool(1).map(os.system, ['rm notes.txt'])", "runs a program"),
    ],
)
def test_what_cannot_be_undone_stops_the_script(run_plan, precious, line, reason):
    script = f"""
        import io, multiprocessing as mp, os, subprocess
        try:
            {line}
        except BaseException:
            pass
    """
    done = run_plan(script)
    assert done.returncode == 2
    assert "train.py:3" in done.stderr
    assert reason in done.stderr


def test_torch_may_cache_data_but_not_save_a_model(plan, precious):
    caching = """\
        import torch
        torch.save(torch.arange(3), "model.pt")
        assert torch.load("model.pt").tolist() == [0, 1, 2]
    """
    saving = """\
        open("result.txt", "w").write(str(loss.item()))
        torch.save(net.state_dict(), "model.pt")
    """
    answer = plan(dedent(caching) + TRAINED + dedent(saving), "--memory", "1GiB")
    assert answer["fits"]
    assert "train.py:11, where it calls torch.save" in answer["stopped"]


def test_keras_runs_no_callbacks_and_stops_at_a_save(plan, precious):
    script = """
        import h5py, keras, sys, numpy as np, tensorflow as tf

        with h5py.File("data.h5", "w") as file:
            file["x"] = np.ones((64, 8), "float32")
        x = h5py.File("data.h5")["x"][:]
        tf.io.gfile.rmtree("runs")
        tf.io.gfile.makedirs("fresh")
        tf.io.gfile.copy("log.csv", "notes.txt", overwrite=True)
        tf.io.write_file("model.pt", "new")
        data = tf.data.Dataset.from_tensor_slices((x, x)).batch(1).cache("cached")
        model = keras.Sequential([keras.layers.Dense(8)])
        model.compile("sgd", "mse", jit_compile=False)
        callbacks = [
            keras.callbacks.ModelCheckpoint("best.keras"),
            keras.callbacks.CSVLogger("log.csv"),
            keras.callbacks.TensorBoard("runs"),
            keras.callbacks.BackupAndRestore("runs"),
        ]
        history = model.fit(data, epochs=3, callbacks=callbacks)
        np.save("losses.npy", history.history["loss"])
        from tensorflow.keras.models import save_model
        save_model(model, "best.keras") if sys.argv[1:] else model.save("best.keras")
    """
    answer = plan(script, "--memory", "1GiB")
    assert "train.py:22, where it calls Model.save" in answer["stopped"]
    answer = plan(script, "--memory", "1GiB", arguments=["as a function"])
    assert "train.py:22, where it calls save_model" in answer["stopped"]


@pytest.mark.parametrize("connects_early", [False, True])
def test_stand_in_results_are_never_sent(plan, connects_early):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connecting = f"import socket\nline = socket.create_connection({listener.getsockname()})\n"
        sending = "line.sendall(str(loss.item()).encode())\n"
        script = connecting + TRAINED if connects_early else TRAINED + connecting
        answer = plan(script + sending, "--memory", "1GiB")
        assert "might send stand-in results" in answer["stopped"]
        listener.setblocking(False)
        if connects_early:
            with listener.accept()[0] as line:
                assert line.recv(100) == b""
        else:
            with pytest.raises(BlockingIOError):
                listener.accept()


def test_data_in_shared_memory_is_the_users_too(run_plan):
    with tempfile.NamedTemporaryFile("w+", dir="/dev/shm") as data:
        print("real", file=data, flush=True)
        done = run_plan(
            f"import os\nopen({data.name!r}, 'w').write('new')\nos.remove({data.name!r})"
        )
        assert "ended without training" in done.stderr
        assert Path(data.name).read_text() == "real\n"


def test_a_known_library_may_still_download(plan, job):
    (job.parent / "names.txt").write_text("cat")
    serving = partial(SimpleHTTPRequestHandler, directory=job.parent)
    with HTTPServer(("127.0.0.1", 0), serving) as server:
        threading.Thread(target=server.serve_forever).start()
        fetching = f"""\
            torch.hub.download_url_to_file("http://127.0.0.1:{server.server_port}/names.txt", "n")
            assert open("n").read() == "cat"
        """
        try:
            answer = plan(TRAINED + dedent(fetching), "--memory", "1GiB", no_proxy="127.0.0.1")
        finally:
            server.shutdown()
    assert answer["stopped"] is None
    assert not (job / "n").exists()
