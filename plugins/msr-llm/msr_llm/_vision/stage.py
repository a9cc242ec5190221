"""The stage `llm.vision`: each step takes the oldest image a little further."""

import hashlib
import itertools
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import attrs
import torch
from PIL import Image
from torch import Tensor

import msr_framework as msr
from msr_llm._model.vision import BETWEEN_IMAGES, Tiling
from msr_llm._vision.load import find_vision, open_tower

MAX_IMAGES = 256
MAX_PIXELS = 80_000_000
# Resampling takes memory in proportion to a side's length, however thin the image is.
MAX_SIDE = 65_535
_GPU_PIXELS_PER_PASS = 6 * 512**2


class _Encoded(NamedTuple):
    placeholder: str
    embeds: Tensor


#: An image's name, and its tiles unless it has been encoded already.
_Cut = tuple[bytes, Tiling | _Encoded]


@attrs.define(eq=False)
class _Work:
    arrival: int
    steps: Generator[None, None, None]
    cut: Future[_Cut]
    """Of the current image."""
    tiles: int = 0
    tokens: int = 0


class Encoder(msr.IStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        self._on_cpu = ctx.device.type == "cpu"
        if (precision := ctx.config.precision) == "auto":
            precision = "int8" if self._on_cpu else "bf16"
        self._rounds = precision == "int8"
        self._dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        found = find_vision(ctx)
        self._vision, self._tower = found.vision, open_tower(ctx, found, precision)
        self._arrivals = itertools.count()
        # Each turn of a chat brings its earlier images again. The least recently used comes first.
        self._recent: dict[bytes, _Encoded] = {}
        # Hashing and resizing a photograph take far longer than a step should, so they happen off the lane.
        self._cutters = ThreadPoolExecutor(min(ctx.threads, ctx.max_batch), thread_name_prefix="msr-vision")

    def preallocate(self) -> None:
        if self._on_cpu:
            return
        # Each batch size once, so that no request waits for kernels to be chosen or memory to be claimed.
        tiles = self._passes(self._vision.cut(Image.new("RGB", (1024, 1024))))[0]
        for count in range(len(tiles), 0, -1):
            list(self._tower.run(tiles[:count].to(self.ctx.device).to(self._dtype), False, lambda _: None))

    def admit(self, seat: msr.Seat) -> None:
        _images(seat)

    def prepare(self, seat: msr.Seat) -> None:
        if images := _images(seat):
            first = self._cutters.submit(self._cut, images[0])
            seat.state = _Work(next(self._arrivals), self._encode(seat, images), first)

    def step_cohort(self, seats: Sequence[msr.Seat]) -> list[msr.Step]:
        # One image fills the device, so taking turns would only make every answer as late as the last.
        ready = [seat for seat in seats if seat.state is not None and seat.state.cut.done()]
        oldest = min(ready, key=lambda seat: seat.state.arrival, default=None)
        # A follow-up question does not wait behind another's new image.
        moving = [seat for seat in ready if seat is oldest or _is_known(seat.state.cut)]
        return [self._advance(seat) if seat in moving else self._hold(seat) for seat in seats]

    def finish(self, seat: msr.Seat, reason: msr.FinishReason) -> None:
        if seat.state is not None:
            seat.state.cut.cancel()
            seat.state.steps.close()

    def diagnostics(self, seat: msr.Seat) -> dict[str, int]:
        work: _Work | None = seat.state
        return {} if work is None else {"tiles": work.tiles, "image_tokens": work.tokens}

    def close(self) -> None:
        self._cutters.shutdown(cancel_futures=True)

    def _hold(self, seat: msr.Seat) -> msr.Step:
        if seat.state is None:
            # Its producer sent no image, and so the prompt has none.
            return msr.Step.DONE
        return msr.Step.MORE if seat.state.cut.done() else seat.wait(seat.state.cut)

    def _advance(self, seat: msr.Seat) -> msr.Step:
        work: _Work = seat.state
        if error := work.cut.exception():
            return seat.fail(f"the image cannot be cut into tiles: {error!r}")
        return next(work.steps, msr.Step.DONE) or msr.Step.MORE

    def _cut(self, image: Tensor) -> _Cut:
        pixels = image.contiguous().numpy()
        content = hashlib.sha256(str(pixels.shape).encode())
        content.update(pixels.data)
        name = content.digest()
        return name, self._recent.get(name) or self._vision.cut(Image.fromarray(pixels))

    def _encode(self, seat: msr.Seat, images: list[Tensor]) -> Generator[None, None, None]:
        work: _Work = seat.state
        for index, image in enumerate(images):
            if index:
                work.cut = self._cutters.submit(self._cut, image)
                yield
            name, found = work.cut.result()
            # An older request may have encoded it while this one waited.
            found = self._recent.get(name) or found
            if isinstance(found, Tiling):
                found = _Encoded(found.placeholder, (yield from self._run_tower(seat, found)))
            self._remember(name, found)
            work.tokens += len(found.embeds)
            seat.emit("placeholder", BETWEEN_IMAGES * bool(index) + found.placeholder)
            seat.emit("embeds", found.embeds)

    def _run_tower(self, seat: msr.Seat, tiling: Tiling) -> Generator[None, None, Tensor]:
        work: _Work = seat.state
        depth, total, parts = len(self._tower.blocks), work.tiles + len(tiling.tiles), list[Tensor]()

        def progress(blocks: int) -> None:
            seat.progress(work.tiles * depth + blocks, total * depth)

        for tiles in self._passes(tiling):
            if parts:
                yield
            run = self._tower.run(tiles.to(self.ctx.device).to(self._dtype), self._rounds, progress)
            parts.append((yield from run).cpu())
            work.tiles += len(tiles)
            progress(0)
        return torch.cat(parts)

    def _passes(self, tiling: Tiling) -> Sequence[Tensor]:
        _, height, width, _ = tiling.tiles.shape
        return torch.split(
            tiling.tiles, 1 if self._on_cpu else max(1, _GPU_PIXELS_PER_PASS // (height * width))
        )

    def _remember(self, name: bytes, encoded: _Encoded) -> None:
        self._recent.pop(name, None)
        self._recent[name] = encoded
        excess = sum(it.embeds.nbytes for it in self._recent.values()) - (self.ctx.config.cache_mib << 20)
        while excess > 0:
            excess -= self._recent.pop(next(iter(self._recent))).embeds.nbytes


def _is_known(cut: Future[_Cut]) -> bool:
    return cut.exception() is None and isinstance(cut.result()[1], _Encoded)


def _given(seat: msr.Seat, name: str) -> Any:
    return seat.inputs[name].value if name in seat.inputs else None


def _images(seat: msr.Seat) -> list[Tensor]:
    images, single = _given(seat, "images") or [], _given(seat, "image")
    if len(images) > MAX_IMAGES:
        raise ValueError(f"there are {len(images)} images, and the limit is {MAX_IMAGES}")
    images = images if single is None else [*images, single]
    for height, width, _ in (image.shape for image in images):
        if height * width == 0:
            raise ValueError(f"the image is {width} x {height}, so it has no pixels")
        if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
            raise ValueError(
                f"the image is {width} x {height}, and the limit is {MAX_PIXELS // 1_000_000} megapixels "
                f"and {MAX_SIDE} pixels a side"
            )
    return images
