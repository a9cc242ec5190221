"""Three ways from a spoken question to a spoken answer, on the same models.

Each stack's `converse(questions, tokens)` starts all the questions at once. For each it gives a list of
(seconds since the start, seconds of audio), one entry a chunk. With `first_only` it stops at the first chunk.
"""

import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from measure import THREADS

WHISPER, LLM = "openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"stages.asr.artifact": f"hf:{WHISPER}", "stages.llm.artifact": f"hf:{LLM}"}
SYSTEM = {"role": "system", "content": "You are a helpful voice assistant. Answer in plain spoken sentences."}


class Msr:
    def __init__(self, overrides=()):
        import msr_framework as msr

        self.engine = msr.Engine.load("voice-chat", overrides=SMALL | dict(overrides))

    def converse(self, questions, tokens, first_only=False):
        import msr_framework as msr

        def one(samples):
            payload = {
                "request:audio": msr.Audio(samples, 16000),
                "request:messages": [SYSTEM],
                "request:sampling": {"min_tokens": tokens, "max_tokens": tokens},
            }
            request = self.engine.submit(payload, msr.Sinks(audio=(audio := msr.StreamChannel())))
            chunks = []
            for chunk in audio:
                chunks.append((time.perf_counter() - start, chunk.duration))
                if first_only:
                    audio.cancel()
            request.result()
            return chunks

        start = time.perf_counter()
        with ThreadPoolExecutor(len(questions)) as pool:
            return list(pool.map(one, questions))


class Voice:
    def __init__(self):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        from huggingface_hub import hf_hub_download
        from piper import PiperVoice

        name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        self._voice = PiperVoice.load(
            *(hf_hub_download("rhasspy/piper-voices", name + e) for e in ("", ".json"))
        )

    def say(self, text, start):
        for chunk in self._voice.synthesize(text):
            yield time.perf_counter() - start, len(chunk.audio_float_array) / chunk.sample_rate


class Glued:
    """faster-whisper int8, told the language; llama.cpp Q8_0, which keeps the system prompt; Piper.

    A conversation is a thread. `Llama` serves one at a time, and Piper speaks beside it.
    """

    SENTENCE, CLAUSE = r"(?<=[^\d\s][.!?:])\s", r"(?<=[^\d\s][.!?:,;])\s"

    def __init__(self):
        import peer_llama
        import peer_whisper

        self.whisper, self.llama, self.voice = (
            peer_whisper.load(WHISPER, THREADS),
            peer_llama.load(LLM),
            Voice(),
        )
        self.llama_lock = threading.Lock()

    def converse(self, questions, tokens, first_only=False, cut=SENTENCE):
        import peer_whisper

        def one(samples):
            heard = peer_whisper.transcribe(self.whisper, samples, "en")
            with ThreadPoolExecutor(1) as speaker, self.llama_lock:
                pieces = self._pieces(heard, tokens, cut)
                # The model pauses for the first piece, which then has both cores and comes sooner.
                chunks = list(self.voice.say(next(pieces), start))
                rest = [] if first_only else [speaker.submit(list, self.voice.say(p, start)) for p in pieces]
            return chunks + [chunk for future in rest for chunk in future.result()]

        start = time.perf_counter()
        with ThreadPoolExecutor(len(questions)) as pool:
            return list(pool.map(one, questions))

    def _pieces(self, heard, tokens, cut):
        messages = [SYSTEM, {"role": "user", "content": heard}]
        never_end = {self.llama.token_eos(): -1e9, 0: -1e9}
        text = ""
        for event in self.llama.create_chat_completion(
            messages, temperature=0, max_tokens=tokens, logit_bias=never_end, stream=True
        ):
            text += event["choices"][0]["delta"].get("content", "")
            *whole, text = re.split(cut, text)
            yield from whole
        yield text


class Sequential:
    """transformers for both models, then Piper: each waits for the one before to end."""

    def __init__(self):
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
        self.whisper = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(LLM)
        self.llm = transformers.AutoModelForCausalLM.from_pretrained(LLM)
        self.voice = Voice()

    def converse(self, questions, tokens, first_only=True):
        (samples,), start = questions, time.perf_counter()
        features = self.processor(samples, sampling_rate=16000, return_tensors="pt").input_features
        heard = self.processor.decode(
            self.whisper.generate(features, language="en")[0], skip_special_tokens=True
        )
        messages = [SYSTEM, {"role": "user", "content": heard.strip()}]
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = self.llm.generate(**prompt, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        reply = self.tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        return [[next(self.voice.say(reply, start))]]
