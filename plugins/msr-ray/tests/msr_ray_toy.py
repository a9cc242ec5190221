"""A stage that answers with its process id, so that a test can tell the replicas apart."""

import ctypes
import os
import time

from fastapi import WebSocket

import msr_framework as msr
import msr_server


class Whoami(msr.IStage):
    """The prompt is the number of chunks, "fault" or "crash"."""

    def prepare(self, seat):
        seat.state = {"sent": 0}

    def step(self, seat):
        prompt = seat.inputs["prompt"].value
        if prompt == "crash":
            ctypes.string_at(0)
        if prompt == "fault":
            # Only a device fault kills a lane, and a CPU has none to offer.
            self.ctx._placement.fault = lambda: "the device fell off the bus"
            raise RuntimeError("a kernel failed")
        seat.emit("text", f"{os.getpid()} ")
        seat.state["sent"] += 1
        if seat.state["sent"] == int(prompt):
            return msr.Step.DONE
        time.sleep(0.02)
        return msr.Step.MORE


class Greeter(msr_server.Extension):
    def add_options(self, parser):
        parser.add_argument("--greeting", default="hello")

    def add_routes(self, server):
        @server.router.websocket("/v1/greet")
        async def greet(socket: WebSocket):
            await socket.accept("realtime")
            await socket.send_text(f"{server.options['greeting']} {os.getpid()}")
            await socket.close()

        @server.router.websocket("/v1/linger")
        async def linger(socket: WebSocket):
            with server.shutdown.hold():
                await socket.accept()
                await server.shutdown.begun.wait()
                await socket.send_text("goodbye")
                await socket.close()


whoami = msr.Runner(
    "toy.whoami",
    build=Whoami,
    inputs={"prompt": msr.Input("text")},
    ports={"text": msr.Port("text")},
    batches=True,
)


@msr.hookimpl
def msr_runners():
    return [whoami]
