"""The stage `smolvlm.encoder`: each step takes the oldest image a little further."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import attrs
import torch
from torch import Tensor

import msr_framework as msr
from msr_smolvlm._tiler import Tiler, Tiling, check_size
from msr_smolvlm._tower import Tower, read_shape

GPU_TILES_PER_STEP = 6
MAX_IMAGES = 256
#: Where `llm.backbone` parts its `image_text`.
BETWEEN_IMAGES = "\f"
RECENT_BYTES = 64 << 20


@attrs.define(eq=False)
class _Work:
    arrival: int
    steps: Generator[msr.Step, None, None]
    tiling: Future[tuple[Tiling, bytes]]
    """The current image's tiles, and a name for them."""
    tiles: int = 0
    tokens: int = 0


class Encoder(msr.IStage):
    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        self._on_cpu = ctx.device.type == "cpu"
        folder = ctx.fetch("*config.json")
        shape = read_shape(folder)
        self._tile_size = shape.image_size
        tokens_per_tile = (shape.patches // shape.scale_factor) ** 2
        self._tiler = Tiler(folder, shape.image_size, tokens_per_tile, ctx.config.tiles_per_side)
        if (precision := ctx.config.precision) == "auto":
            precision = "int8" if self._on_cpu else "bf16"
        ctx.fetch("model*.safetensors")
        key = ("msr-smolvlm", str(folder.resolve()), precision, str(ctx.device))
        self._tower = ctx.shared.get(key, lambda: Tower(shape, folder, ctx.device, precision))
        self._arrivals = itertools.count()
        # Each turn of a chat brings its earlier images again. The least recently used comes first.
        self._recent: dict[bytes, Tensor] = {}
        # Resizing a photograph takes far longer than a step should, so it happens off the lane.
        self._cutters = ThreadPoolExecutor(min(ctx.threads, ctx.max_batch), thread_name_prefix="msr-smolvlm")

    def preallocate(self) -> None:
        if self._on_cpu:
            return
        # Each batch size once, so that no request waits for kernels to be chosen or memory to be claimed.
        for count in range(GPU_TILES_PER_STEP, 0, -1):
            hidden = self._tower.embed(torch.zeros(count, 3, self._tile_size, self._tile_size))
            for index in range(self._tower.depth):
                hidden = self._tower.layer(index, hidden)
            self._tower.project(hidden)

    def admit(self, seat: msr.Seat) -> None:
        _images(seat)

    def prepare(self, seat: msr.Seat) -> None:
        if images := _images(seat):
            seat.state = _Work(next(self._arrivals), self._encode(seat, images), self._cut(images[0]))

    def step_cohort(self, seats: Sequence[msr.Seat]) -> list[msr.Step]:
        # One image fills the device, so taking turns would only make every answer as late as the last.
        ready = [seat for seat in seats if seat.state is not None and seat.state.tiling.done()]
        oldest = min(ready, key=lambda seat: seat.state.arrival, default=None)
        return [self._advance(seat) if seat is oldest else self._hold(seat) for seat in seats]

    def finish(self, seat: msr.Seat, reason: msr.FinishReason) -> None:
        if seat.state is not None:
            seat.state.tiling.cancel()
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
        return msr.Step.MORE if seat.state.tiling.done() else seat.wait(seat.state.tiling)

    def _advance(self, seat: msr.Seat) -> msr.Step:
        work: _Work = seat.state
        if error := work.tiling.exception():
            return seat.fail(f"the image cannot be cut into tiles: {error!r}")
        return next(work.steps, msr.Step.DONE)

    def _cut(self, image: Tensor) -> Future[tuple[Tiling, bytes]]:
        def cut() -> tuple[Tiling, bytes]:
            tiling = self._tiler.cut(image)
            name = hashlib.sha256(tiling.placeholder.encode())
            name.update(tiling.tiles.contiguous().numpy().data)
            return tiling, name.digest()

        return self._cutters.submit(cut)

    def _encode(self, seat: msr.Seat, images: list[Tensor]) -> Generator[msr.Step, None, None]:
        work: _Work = seat.state
        for index, image in enumerate(images):
            if index:
                work.tiling = self._cut(image)
                yield msr.Step.MORE
            tiling, name = work.tiling.result()
            seat.emit("placeholder", BETWEEN_IMAGES * bool(index) + tiling.placeholder)
            if "images" not in seat.inputs:
                yield from self._run_tower(seat, tiling, functools.partial(seat.emit, "embeds"))
                return
            if (embeds := self._recent.pop(name, None)) is None:
                parts: list[Tensor] = []
                yield from self._run_tower(seat, tiling, functools.partial(_keep, parts))
                embeds = torch.cat(parts)
            else:
                work.tokens += len(embeds)
            self._recent[name] = embeds
            while sum(kept.nbytes for kept in self._recent.values()) > RECENT_BYTES:
                del self._recent[next(iter(self._recent))]
            seat.emit("embeds", embeds)

    def _run_tower(
        self, seat: msr.Seat, tiling: Tiling, give: Callable[[Tensor], None]
    ) -> Generator[msr.Step, None, None]:
        """Yields between steps: a layer of one tile on a CPU, a few whole tiles on a GPU."""
        work: _Work = seat.state
        depth, total = self._tower.depth, work.tiles + len(tiling.tiles)
        for tiles in tiling.tiles.split(1 if self._on_cpu else GPU_TILES_PER_STEP):
            hidden = self._tower.embed(tiles)
            for index in range(depth):
                if self._on_cpu and index:
                    seat.progress(work.tiles * depth + index, total * depth)
                    yield msr.Step.MORE
                hidden = self._tower.layer(index, hidden)
            embeds = self._tower.project(hidden)
            give(embeds)
            work.tiles += len(tiles)
            work.tokens += len(embeds)
            # An older image may overtake this one, which must not sit on device memory meanwhile.
            del hidden, embeds
            seat.progress(work.tiles * depth, total * depth)
            if work.tiles < total:
                yield msr.Step.MORE


def _keep(parts: list[Tensor], embeds: Tensor) -> None:
    parts.append(embeds.cpu())


def _given(seat: msr.Seat, name: str) -> Any:
    return seat.inputs[name].value if name in seat.inputs else None


def _images(seat: msr.Seat) -> list[Tensor]:
    images, single = _given(seat, "images") or [], _given(seat, "image")
    if len(images) > MAX_IMAGES:
        raise ValueError(f"there are {len(images)} images, and the limit is {MAX_IMAGES}")
    images = images if single is None else [*images, single]
    for image in images:
        check_size(image)
    return images
