"""DETR's checkpoints name timm's ResNet, which needs torchvision. transformers has the same network."""

import re
from typing import Any

_BLOCKS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
_WEIGHT = re.compile(
    r"(?P<prefix>.*\.backbone\.(?:conv_encoder\.)?model)\.(?:layer(?P<stage>\d)\.(?P<block>\d+)\.)?"
    r"(?:(?:conv|bn)(?P<place>\d)|downsample\.\d)\.(?P<rest>\w+)"
)


def without_timm(settings: dict[str, Any]) -> dict[str, Any] | None:
    """`config.json` with transformers' ResNet in place of timm's. None for any other checkpoint."""
    # transformers' ResNet has no dilation.
    if settings["model_type"] != "detr" or settings.get("dilation"):
        return None
    named = settings.get("backbone_config") or settings
    is_timm = named.get("use_timm_backbone", True) if named is settings else "timm" in named["model_type"]
    if not is_timm or not (blocks := _BLOCKS.get(named.get("backbone") or "resnet50")):
        return None
    backbone = {"model_type": "resnet", "depths": blocks, "out_features": [f"stage{n}" for n in (1, 2, 3, 4)]}
    kept = {key: value for key, value in settings.items() if "backbone" not in key}
    return kept | {"backbone_config": backbone}


def renamed(name: str) -> str:
    """A tensor's name in transformers' ResNet."""
    if not (parts := _WEIGHT.fullmatch(name)):
        return name
    where = "embedder.embedder"
    if parts["stage"]:
        inside = f"layer.{int(parts['place']) - 1}" if parts["place"] else "shortcut"
        where = f"encoder.stages.{int(parts['stage']) - 1}.layers.{parts['block']}.{inside}"
    is_convolution = re.search(r"(conv\d|downsample\.0)\.weight$", name)
    return f"{parts['prefix']}.{where}.{'convolution' if is_convolution else 'normalization'}.{parts['rest']}"
