# `msr serve` in a container. docs/serving.md says how to build and run it.
FROM python:3.12-slim-bookworm AS base

# The compiler that msr-kernels needs stays in this stage.
FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
RUN python -m venv /opt/msr
ENV PATH=/opt/msr/bin:$PATH PIP_NO_CACHE_DIR=1
# Before the source is copied, so that a change to MSR does not download torch again.
ARG TORCH="torch==2.13.0"
RUN pip install $TORCH
ARG PLUGINS="server live vad kernels llm whisper parakeet text piper kokoro smolvlm openai agent transformers"
WORKDIR /source
COPY . .
RUN pip install . $(printf './plugins/msr-%s ' $PLUGINS)

FROM base
COPY --from=build /opt/msr /opt/msr
RUN useradd --create-home --uid 1000 msr && install --directory --owner msr /models
ENV PATH=/opt/msr/bin:$PATH HF_HOME=/models/huggingface MSR_CACHE=/models/msr
USER msr
WORKDIR /home/msr
VOLUME /models
EXPOSE 8000
# The first start downloads the models.
HEALTHCHECK --start-period=15m CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
# This does not start without MSR_API_KEY or --no-key.
ENTRYPOINT ["msr", "serve", "--host", "0.0.0.0"]
CMD ["voice-chat", "speak"]
