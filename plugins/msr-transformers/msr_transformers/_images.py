"""`hf.classify_image` and `hf.detect`."""

from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

import msr_framework as msr
from msr_framework.modeling import read_config
from msr_transformers._batching import Batching, Budget, Piece, Work
from msr_transformers._checkpoint import PROCESSOR, Task, open_image_processor, open_model
from msr_transformers._labels import emit_labels, label_names, scores_of

#: Many processors scale the short side to a fixed size, which would make a thinner picture take gigabytes.
_MOST_ASPECT = 200


class _Pictures(Batching):
    """Only pictures that come to the same size are batched, since padding changes what a model sees."""

    def __init__(self, ctx: msr.StageContext) -> None:
        super().__init__(ctx)
        folder = self.fetch(ctx)
        self.settings = read_config(folder / "config.json")
        self.names = label_names(self.settings)
        self.processor, self.model = open_image_processor(folder), open_model(ctx, folder, self.task)
        self.budget = Budget((4 if ctx.device.type == "cpu" else 128) * 224 * 224)

    def preallocate(self) -> None:
        # Kernels are chosen on first use, which no request should wait for.
        self.run([self._piece(torch.zeros(64, 64, 3, dtype=torch.uint8))])

    def admit(self, seat: msr.Seat) -> None:
        if (image := seat.inputs["image"].value) is not None:
            height, width, _ = image.shape
            if not 0 < max(height, width) <= _MOST_ASPECT * min(height, width):
                raise msr.Refused(
                    f"the picture is {width} x {height}: it must have pixels, "
                    f"and one side may be at most {_MOST_ASPECT} times the other"
                )

    def prepare(self, seat: msr.Seat) -> None:
        self.admit(seat)
        if (image := seat.inputs["image"].value) is None:
            seat.refuse("the stage before gave no picture")
        else:
            seat.state = Work([self._piece(image)])

    def _piece(self, image: Tensor) -> Piece:
        try:
            inputs = dict(self.processor(images=Image.fromarray(image.numpy()), return_tensors="pt"))
        except ValueError as error:
            size = f"{image.shape[1]} x {image.shape[0]}"
            raise msr.Refused(f"a picture of {size} cannot be scaled for this model: {error}") from error
        return Piece(inputs, inputs["pixel_values"].numel() // 3, inputs["pixel_values"].shape)

    def outputs(self, batch: list[Piece]) -> Any:
        names = batch[0].data
        return self.model(
            **{n: torch.cat([piece.data[n] for piece in batch]).to(self.ctx.device) for n in names}
        )


class Classify(_Pictures):
    task = Task(
        "a classifier of pictures",
        ("ForImageClassification",),
        ("MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",),
        PROCESSOR,
    )

    def run(self, batch: list[Piece]) -> list[Tensor]:
        return list(scores_of(self.outputs(batch).logits, self.settings).cpu())

    def answer(self, seat: msr.Seat, work: Work) -> None:
        emit_labels(seat, work.pieces[0].result, self.names, self.ctx.config.top)


class Detect(_Pictures):
    task = Task(
        "a detector of objects", ("ForObjectDetection",), ("MODEL_FOR_OBJECT_DETECTION_MAPPING",), PROCESSOR
    )

    def run(self, batch: list[Piece]) -> list[Any]:
        outputs = self.outputs(batch)
        rows = zip(outputs.logits.cpu().split(1), outputs.pred_boxes.cpu().split(1), strict=True)
        return [SimpleNamespace(logits=logits, pred_boxes=boxes) for logits, boxes in rows]

    def answer(self, seat: msr.Seat, work: Work) -> None:
        image = seat.inputs["image"].value
        height, width, _ = image.shape
        (found,) = self.processor.post_process_object_detection(
            work.pieces[0].result, threshold=self.ctx.config.threshold, target_sizes=[(height, width)]
        )
        order = found["scores"].argsort(descending=True, stable=True)
        objects, crops = [], []
        for number, score, box in zip(
            *(found[k][order].tolist() for k in ("labels", "scores", "boxes")), strict=True
        ):
            (left, right), (top, bottom) = _within(box[0::2], width), _within(box[1::2], height)
            objects.append({"label": self.names[number], "score": score, "box": [left, top, right, bottom]})
            crops.append(image[top:bottom, left:right])
        seat.emit("objects", objects)
        if seat.wants("crops"):
            seat.emit("crops", [crop.clone() for crop in crops])


def _within(ends: list[float], size: int) -> tuple[int, int]:
    """In whole pixels of the picture, and at least one."""
    start = min(max(round(ends[0]), 0), size - 1)
    return start, min(max(round(ends[1]), start + 1), size)
