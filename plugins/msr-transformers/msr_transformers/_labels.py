"""From a classifier's logits to its labels, for texts and pictures alike."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

import msr_framework as msr


def label_names(settings: Mapping[str, Any]) -> list[str]:
    """By number, from `config.json`. It leaves out names that are transformers' defaults."""
    named = {int(number): str(name) for number, name in (settings.get("id2label") or {}).items()}
    count = len(named) or settings.get("num_labels", 2)
    return [named.get(number, f"LABEL_{number}") for number in range(count)]


def scores_of(logits: Tensor, settings: Mapping[str, Any]) -> Tensor:
    problem = settings.get("problem_type")
    if problem == "regression":
        return logits
    exclusive = problem != "multi_label_classification" and logits.shape[-1] > 1
    return logits.softmax(-1) if exclusive else logits.sigmoid()


def emit_labels(seat: msr.Seat, scores: Tensor, names: list[str], top: int | None) -> None:
    values, numbers = (part[:top].tolist() for part in scores.sort(descending=True, stable=True))
    seat.emit(
        "scores", [{"label": names[n], "score": value} for n, value in zip(numbers, values, strict=True)]
    )
    seat.emit("label", names[numbers[0]])
