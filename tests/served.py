"""`msr serve` in a process of its own, whose memory the large tests read."""

import contextlib
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from odd_requests import send

MB = 1_000_000


class Served:
    def __init__(self, process, port):
        self.process, self.port = process, port

    def memory(self, kind):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(rf"{kind}:\s+(\d+)", status)[1])

    @contextlib.contextmanager
    def watched(self):
        """Gives a list, which gets the seconds that each `/health` takes meanwhile."""
        waits, done = [], threading.Event()

        def watch():
            while not done.wait(0.02 * bool(waits)) or not waits:
                start = time.monotonic()
                assert send(self.port, "GET", "/health")[0] == 200
                waits.append(time.monotonic() - start)

        with ThreadPoolExecutor() as pool:
            watching = pool.submit(watch)
            try:
                yield waits
            finally:
                done.set()
            watching.result()


@contextlib.contextmanager
def serve(folder, *arguments, may_grow=2000 * MB):
    log = folder / "serve.log"
    with log.open("w") as file:
        process = psutil.Popen(
            [Path(sys.executable).with_name("msr"), "serve", *arguments, "--port=0"], stderr=file
        )
    try:
        while not (ready := re.search(r"Serving .*:(\d+)\n", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.2)
        served = Served(process, int(ready[1]))
        process.rlimit(psutil.RLIMIT_DATA, (served.memory("VmData") + may_grow,) * 2)
        yield served
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()
