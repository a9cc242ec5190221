"""A stage that answers with its process id, so that a test can tell the replicas apart."""

import os
import time

import msr_framework as msr


class Whoami(msr.IStage):
    """The prompt is the number of chunks, or "fault"."""

    def prepare(self, seat):
        seat.state = {"sent": 0}

    def step(self, seat):
        prompt = seat.inputs["prompt"].value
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


@msr.hookimpl
def msr_runners():
    inputs, ports = {"prompt": msr.Input("text")}, {"text": msr.Port("text")}
    return [msr.Runner("toy.whoami", build=Whoami, inputs=inputs, ports=ports, batches=True)]
