"""The stage `agent.loop`: ask the model, run the tools that it calls, and ask again."""

from collections.abc import Generator, Mapping
from typing import Any

import msr_framework as msr
from msr_agent._config import Config
from msr_agent._toolbox import Toolbox

#: Work that yields whenever its seat must wait.
Waiting = Generator[msr.Step, None, None]
_STREAMED = ("reasoning", "text")


class Loop(msr.IStage):
    """Not a function, whose words would be passed on one step of the model late. A state is a `Waiting`."""

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        self._config: Config = ctx.config
        self._toolbox = Toolbox(ctx)

    def admit(self, seat: msr.Seat) -> None:
        if "tools" in seat.inputs:
            self._clients_names(seat.inputs["tools"].value)

    def prepare(self, seat: msr.Seat) -> None:
        seat.state = self._rounds(seat, {name: source.value for name, source in seat.inputs.items()})

    def step(self, seat: msr.Seat) -> msr.Step:
        work: Waiting = seat.state
        return next(work, msr.Step.DONE)

    def finish(self, seat: msr.Seat, reason: msr.FinishReason) -> None:
        if seat.state is not None:
            seat.state.close()

    def close(self) -> None:
        self._toolbox.close()

    def _rounds(self, seat: msr.Seat, given: dict[str, Any]) -> Waiting:
        theirs, sampling = self._clients_names(given.get("tools")), given.get("sampling") or {}
        # A client that requires a call wants one that it will get to see.
        own = [] if theirs and sampling.get("tool_choice") == "required" else self._toolbox.offers
        # Ours come first, so that all clients' prompts begin alike and share the model's cache.
        inputs: dict[str, Any] = given | {"tools": [*own, *(given.get("tools") or ())] or None}
        talk, rounds = _talk(given), []
        for rounds_left in reversed(range(self._config.max_rounds + 1)):
            reply = yield from self._ask(seat, inputs)
            calls = reply.get("tool_calls") or []
            ours = [call for call in calls if call["function"]["name"] not in theirs]
            if ours:
                if (inputs.get("sampling") or {}).get("tool_choice") == "none":
                    raise RuntimeError("the model called a tool where it had to answer in words")
                if reply["text"][-1:].strip():
                    # This parts two rounds' words, and has these spoken while the tools run.
                    seat.emit("text", "\n\n")
                results = yield from self._run(seat, ours)
                caller = {"role": "assistant", "content": None, "tool_calls": ours}
                seat.emit("steps", [caller, *results])
                rounds.append(
                    [(it["function"], own["content"]) for it, own in zip(ours, results, strict=True)]
                )
                thought = {"reasoning_content": reply["reasoning"]} if reply.get("reasoning") else {}
                talk = [*talk, caller | {"content": reply["text"] or None} | thought, *results]
            if for_client := [call for call in calls if call["function"]["name"] in theirs]:
                seat.emit("tool_calls", for_client)
            if for_client or not ours:
                return
            # A call that was required has been made, and a message that was to go on has ended.
            later = {k: v for k, v in sampling.items() if k != "continue_final_message"}
            # A small model that has repeated a round, and learnt nothing by it, would do so to the last.
            is_stuck = len(rounds) > 1 and rounds[-1] == rounds[-2]
            later["tool_choice"] = "auto" if rounds_left > 1 and not is_stuck else "none"
            inputs = inputs | {"messages": talk, "transcript": None, "prompt": None, "sampling": later}

    def _ask(self, seat: msr.Seat, inputs: Mapping[str, Any]) -> Generator[msr.Step, None, dict[str, Any]]:
        """Passes the model's words on as they come, and gives all that it wrote, by port."""
        llm = self._config.llm
        run, streamed = llm(**inputs), [port for port in _STREAMED if port in llm.ports]
        while True:
            # Before the reads, so that no chunk is missed.
            done = run.done()
            for port in streamed:
                for chunk in run.read(port):
                    seat.emit(port, chunk)
            if done:
                break
            yield seat.wait()
        reply = run.result()
        written = {port: getattr(reply, port) for port in streamed}
        chunks = run.read("tool_calls") if "tool_calls" in llm.ports else []
        return written | {"tool_calls": [call for chunk in chunks for call in chunk]}

    def _run(self, seat: msr.Seat, calls: list[Any]) -> Generator[msr.Step, None, list[dict[str, Any]]]:
        """Gives a message with each call's result."""
        confirmed = self.ctx.when_confirmed(seat)
        while not confirmed.done():
            yield seat.wait(confirmed)
        confirmed.result()
        results = self._toolbox.run(calls)
        try:
            while not results.done():
                yield seat.wait(results)
        finally:
            results.cancel()
        return [
            {"role": "tool", "tool_call_id": call["id"], "content": result}
            for call, result in zip(calls, results.result(), strict=True)
        ]

    def _clients_names(self, tools: Any) -> set[str]:
        """What is no tool at all is left for the model's stage to refuse."""
        names = set()
        for tool in tools or ():
            match tool:
                case {"function": {"name": str(name)}}:
                    if name in self._toolbox.tools:
                        raise msr.Refused(f"the agent has a tool '{name}' of its own; rename the request's")
                    names.add(name)
        return names


def _talk(given: Mapping[str, Any]) -> list[Any]:
    """The messages with the user's last turn, which in later rounds must stand before the calls."""
    said = "\n".join(filter(None, (given.get("transcript", "").strip(), given.get("prompt", ""))))
    turn = [{"role": "user", "content": said}] if said.strip() else []
    return [*(given.get("messages") or ()), *turn]
