"""One reply: its thread carries the engine's chunks to the application as events."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

import msr_framework as msr
from msr_live import _events as events
from msr_live._messages import Message, ToolCall, new_id
from msr_live._outbox import MAX_SOUND_BYTES
from msr_live._requests import TOO_LONG, Answer
from msr_live._settings import Settings
from msr_live._sound import Sound
from msr_live._state import State

_log = logging.getLogger("msr_live")

_GO_ON = "(You were cut off by mistake. Go on from where you stopped, in the same language.)"

_Taker = Callable[[Any], None]
_Source = tuple[msr.StreamChannel, _Taker]


def _waiting(channel: msr.StreamChannel) -> Iterator[Any]:
    """The chunks that are in the channel now: each read is begun, and given up if it would have to wait."""
    while True:
        with contextlib.closing(channel.__anext__()) as read:
            try:
                read.send(None)
            except StopIteration as arrived:
                yield arrived.value
                continue
            except (StopAsyncIteration, msr.RequestFailed):
                pass
        return


class Reply:
    def __init__(
        self,
        state: State,
        settings: Settings,
        messages: Sequence[Message] | None,
        *,
        keep: bool,
        go_on: bool,
        answer_for: Callable[[Sequence[Message], Settings], Answer],
        on_end: Callable[["Reply", events.ReplyEnded], None],
    ) -> None:
        self.id, self.message_id, self.keep = new_id("resp"), new_id(), keep
        self.answers_the_talk = keep and messages is None
        self.answer: Answer | None = None
        self.ended = False
        self._state, self._settings = state, settings
        self._answer_for, self._on_end = answer_for, on_end
        self._given, self._go_on = messages, go_on
        # What is added from now on is not answered, and comes after this reply.
        self._asked = [message.id for message in state.history.messages]
        self._sound = Sound()
        self._thoughts: list[str] = []
        self._begun = False

    def start(self) -> None:
        self._state.outbox.put(events.ReplyStarted(self.id, self._settings.speak))
        threading.Thread(target=self._run, name="msr-live reply", daemon=True).start()

    @property
    def message(self) -> Message:
        """As it stands."""
        seconds = self._sound.seconds if self._settings.speak else None
        return Message("assistant", self._sound.text, id=self.message_id, audio_seconds=seconds)

    def stop(self, status: events.ReplyStatus, played: float | None = None) -> None:
        """End it now. A spoken reply keeps the words of the sound that was played, or else handed over."""
        if self.answer is not None:
            self.answer.cancel()
        message = self.message
        if self._settings.speak:
            seconds = self._sound.seconds - self._state.outbox.withdraw_audio(self.message_id)
            seconds = max(0.0, seconds if played is None else min(played, seconds))
            self._sound.stop()
            message = attrs.evolve(message, text=self._sound.heard(seconds), audio_seconds=seconds)
        self._end(events.ReplyEnded(self.id, status, (message,) if self._begun else ()))

    def _run(self) -> None:
        try:
            if answer := self._ask():
                self._carry(answer)
        except Exception as error:  # The application waits for this reply's end, whatever went wrong.
            if not isinstance(error, msr.Refused):
                _log.warning("a reply failed", exc_info=True)
            self._fail(str(error), error.code if isinstance(error, msr.Refused) else None)

    def _ask(self) -> Answer | None:
        state, messages = self._state, self._given
        with state.lock:
            if messages is None:
                asked = set(self._asked)
                state.changed.wait_for(lambda: self.ended or state.history.untranscribed.isdisjoint(asked))
                messages = [message for message in state.history.messages if message.id in asked]
                messages += [Message("user", _GO_ON)] * self._go_on
            if not self.ended:
                self.answer = self._answer_for(messages, self._settings)
            return self.answer

    def _carry(self, answer: Answer) -> None:
        request = answer.request or answer.submit()
        while True:
            asyncio.run(self._read_all(answer.channels))
            response = request.result()
            # Behind a guard, or at an endpoint, a prompt is found too long only after `submit`.
            # After a round of tools the new request goes on from their results, so nothing is said twice.
            would_repeat = (self._begun or self._thoughts) and not answer.ran_tools
            if response.code != TOO_LONG or would_repeat or not answer.shorten():
                break
            request = answer.submit()
        if not response.ok:
            self._fail(response.error, response.code, response)
        elif msr.FinishReason.CANCELLED in response.terminal_reasons.values():
            self._fail("the engine was closed", None, response)
        else:
            self._complete(
                response, [call for chunk in answer.channels.get("tool_calls", ()) for call in chunk]
            )

    async def _read_all(self, channels: Mapping[str, msr.StreamChannel]) -> None:
        takers: dict[str, _Taker] = {
            "reasoning": self._take_thought,
            "steps": self._take_steps,
            "text": self._take_text,
            "audio": self._take_audio,
        }
        sources = [(channels[name], take) for name, take in takers.items() if name in channels]
        await asyncio.gather(*(self._read(*source, sources[:n]) for n, source in enumerate(sources)))

    async def _read(self, channel: msr.StreamChannel, take: _Taker, earlier: Sequence[_Source]) -> None:
        """What waits in the `earlier` channels goes first: so words are in before their sound."""
        # The response has the error.
        with contextlib.suppress(msr.RequestFailed):
            async for chunk in channel:
                self._state.outbox.wait_for_room(lambda: self.ended)
                with self._state.lock:
                    if self.ended:
                        return
                    for other, take_other in earlier:
                        for waiting in _waiting(other):
                            take_other(waiting)
                    take(chunk)

    def _take_thought(self, text: str) -> None:
        self._thoughts.append(text)
        self._state.outbox.put(events.ReplyReasoning(self.id, text))

    def _take_steps(self, steps: msr.Messages) -> None:
        """They enter the history at once, since a tool's effect stays even if the reply is then cut off."""
        assert self.answer is not None
        results = {step["tool_call_id"]: step["content"] for step in steps if step["role"] == "tool"}
        ran = [(self._call(it), results[it["id"]]) for step in steps for it in step.get("tool_calls") or ()]
        made = [Message("assistant", tool_call=call) for call, _ in ran]
        made += [Message("tool", result, tool_call_id=call.id) for call, result in ran]
        # So that no tool is run twice, if the request must be made again with fewer turns.
        self.answer.kept += made
        self.answer.ran_tools = True
        history = self._state.history
        for message in made if self.keep else ():
            # All the reply's words are one message, which follows the results that it tells of.
            index = history.index(self.message_id) if self.message_id in history else self._place()
            history.add(message, index)
            self._asked.append(message.id)
        for call, result in ran:
            self._state.outbox.put(events.ToolRan(self.id, call, result))

    def _call(self, call: Mapping[str, Any]) -> ToolCall:
        # Some endpoints number the calls of every reply from 0.
        call_id = new_id("call") if self._state.history.has_call(call["id"]) else call["id"]
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        return ToolCall(call_id, name, arguments, extra_content=call.get("extra_content"))

    def _take_text(self, text: str) -> None:
        if text:
            # An endpoint may send what no message can hold. That fails the reply, and keeps it out.
            Message("assistant", self._sound.text + text)
            self._begin()
            self._sound.text += text
            self._state.outbox.put(events.ReplyText(self.id, self.message_id, text))

    def _take_audio(self, audio: msr.Audio) -> None:
        if self._state.outbox.sound_bytes > MAX_SOUND_BYTES:
            raise msr.Refused(
                f"the reply got {MAX_SOUND_BYTES >> 20} MB of sound ahead of its reader", code="not_read"
            )
        self._begin()
        self._sound.add(audio, self._state.audio_seconds)
        self._state.outbox.put(events.ReplyAudio(self.id, self.message_id, audio))

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._add(self.message)
            if self.keep and self._settings.speak:
                self._state.history.sounds[self.message_id] = self._sound

    def _add(self, message: Message) -> None:
        if self.keep:
            self._state.history.add(message, self._place(), self.id)
            self._asked.append(message.id)

    def _place(self) -> int:
        messages, asked = self._state.history.messages, set(self._asked)
        return max((n + 1 for n, other in enumerate(messages) if other.id in asked), default=0)

    def _complete(self, response: msr.Response, calls: list[dict[str, Any]]) -> None:
        with self._state.lock:
            if self.ended:
                return
            self._sound.finish()
            made = [self.message] if self._begun else []
            for number, call in enumerate([self._call(call) for call in calls]):
                reasoning = "" if number else "".join(self._thoughts)
                made.append(message := Message("assistant", tool_call=call, reasoning=reasoning))
                self._add(message)
                self._state.outbox.put(events.ToolCalled(self.id, message.id, call))
            status: events.ReplyStatus = "completed"
            counts = None
            if (usage := response.usage_of("text")) is not None:
                status = "length" if usage.stop_reason in ("length", "loop") else status
                counts = events.Usage(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens or 0)
            self._end(events.ReplyEnded(self.id, status, tuple(made), counts, response=response))

    def _fail(self, error: str, code: str | None, response: msr.Response | None = None) -> None:
        with self._state.lock:
            if self.ended:
                return
            if self.answer is not None:
                self.answer.cancel()
            if self._settings.speak:
                # What sound there is may still be playing, and be interrupted.
                self._sound.text = self._sound.heard(self._sound.seconds)
                self._sound.finish()
            made = (self.message,) if self._begun else ()
            self._end(events.ReplyEnded(self.id, "failed", made, None, error, code, response))

    def _end(self, event: events.ReplyEnded) -> None:
        self.ended = True
        if self._begun:
            self._state.history.replace(event.messages[0])
        self._on_end(self, event)
        self._state.changed.notify_all()
