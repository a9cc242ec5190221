"""A checkpoint's files, and transformers' model of them. No code or pickle among them is ever opened."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import torch

import msr_framework as msr
import msr_kernels
from msr_framework.modeling import Tensors, own_weights, read_config
from msr_transformers import _detr

#: They are named in full, since a glob's `*` would also reach the exports in a repository's folders.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
#: What stands for `tokenizer.json` where there is none.
VOCABULARIES = (
    *("vocab.txt", "vocab.json", "merges.txt", "target_vocab.json", "source.spm", "target.spm"),
    *("spiece.model", "spm.model", "sentencepiece.bpe.model", "tokenizer.model"),
)
PROCESSOR = ("preprocessor_config.json", "processor_config.json")
GENERATION = "generation_config.json"
_OFFLINE: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


@attrs.frozen
class Task:
    """A kind of checkpoint."""

    #: For messages.
    name: str
    #: One of these is in the name of such a checkpoint's architecture.
    marks: tuple[str, ...]
    #: transformers' tables from a config to its model's class. The first that has the config counts.
    tables: tuple[str, ...]
    files: tuple[str, ...]
    #: Parts of the model whose result is not used, so that a checkpoint may lack them.
    unused: tuple[str, ...] = ()


def fetch(ctx: msr.StageContext, task: Task, inside: str = "") -> Path:
    """The folder of the checkpoint. One of another kind is refused before its weights are downloaded."""

    def fetched(*names: str) -> Path:
        return ctx.fetch(*(Path(inside, name).as_posix() for name in names)) / inside

    settings = read_config(fetched("config.json") / "config.json")
    if "model_type" not in settings:
        raise ValueError("its config.json has no model_type, so it is no checkpoint of transformers")
    if settings.get("quantization_config"):
        raise ValueError("the checkpoint is quantised: name its original, which is rounded as it is loaded")
    named = ", ".join(settings.get("architectures") or ())
    if named and not any(mark in named for mark in task.marks):
        raise ValueError(f"this runner needs {task.name}, and the checkpoint is a {named}")
    folder = fetched("config.json", *task.files, *WEIGHTS)
    if TOKENIZER[0] in task.files and not (folder / TOKENIZER[0]).is_file():
        fetched("config.json", *VOCABULARIES)
    return folder


def open_model(ctx: msr.StageContext, folder: Path, task: Task) -> Any:
    """On the stage's device, and shared with other stages. All but its linear layers stay in fp32."""

    def load() -> Any:
        model = own_weights(_built(folder, task), ctx.device)
        return msr_kernels.accelerate(model, precision=ctx.config.precision)

    return ctx.shared.get(("msr-transformers", folder, task, ctx.device, ctx.config.precision), load)


def _built(folder: Path, task: Task) -> Any:
    import transformers

    config = _config(folder)
    tables = [getattr(transformers, name) for name in task.tables]
    classes = next((table[type(config)] for table in tables if type(config) in table), None)
    if classes is None:
        raise ValueError(f"this runner needs {task.name}, and transformers has none for {config.model_type}")
    classes = classes if isinstance(classes, tuple | list) else [classes]
    cls = next((one for one in classes if one.__name__ in (config.architectures or ())), classes[0])
    tensors = Tensors(folder)
    rename = _detr.renamed if _detr.without_timm(read_config(folder / "config.json")) else str
    with _quietly():
        # Given tensors and no folder, transformers opens no pickle, adapter or code that lies there.
        model, report = cls.from_pretrained(
            None,
            config=config,
            state_dict={rename(name): tensors.stored(name) for name in tensors.names()},
            dtype=torch.float32,
            # Both are set, because config.json could name code on the hub for either.
            attn_implementation=None,
            experts_implementation=None,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    # transformers only warns of these, and goes on with random weights.
    unset = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if lacking := sorted(name for name in unset if not any(part in name for part in task.unused)):
        raise ValueError(
            f"{folder} is not {task.name}, or is damaged: it lacks {len(lacking)} of the tensors that "
            f"config.json implies, or has them in another shape, such as {lacking[0]}"
        )
    own = {re.sub(r"\d+", "", name) for name in model.state_dict()}
    if spare := sorted(name for name in report["unexpected_keys"] if re.sub(r"\d+", "", name) in own):
        raise ValueError(f"{folder} is damaged: it has more layers than config.json says, such as {spare[0]}")
    if (file := folder / GENERATION).is_file() and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_dict(read_config(file))
    return model.requires_grad_(False)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Without transformers' report on the weights, which is checked here, and without its progress bar."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    # Even a bar that is switched off would start a thread of tqdm's, which never ends.
    hook = logging.set_tqdm_hook(lambda make, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(level)


def _config(folder: Path) -> Any:
    import transformers

    settings = read_config(folder / "config.json")
    foreign = [name for name in settings.get("architectures") or () if not hasattr(transformers, name)]
    if settings["model_type"] not in transformers.CONFIG_MAPPING or (foreign and settings.get("auto_map")):
        raise ValueError(
            f"transformers {transformers.__version__} has no {', '.join(foreign) or settings['model_type']}, "
            "and code that comes with a checkpoint is never run"
        )
    if changed := _detr.without_timm(settings):
        return transformers.AutoConfig.for_model(**changed)
    return transformers.AutoConfig.from_pretrained(folder, **_OFFLINE)


def open_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    # Without its files, transformers makes a tokenizer to which every word is unknown.
    if not any((folder / name).is_file() for name in (TOKENIZER[0], *VOCABULARIES)):
        raise ValueError(f"{folder} has no tokenizer.json, nor a vocabulary in its place")
    return AutoTokenizer.from_pretrained(folder, config=_config(folder), **_OFFLINE)


def open_image_processor(folder: Path) -> Any:
    # From the top of the package, some versions give it only if torchvision is installed.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    # Pillow's, so that results do not depend on whether torchvision is installed.
    with _quietly():
        return AutoImageProcessor.from_pretrained(folder, backend="pil", **_OFFLINE)


def open_feature_extractor(folder: Path) -> Any:
    from transformers import AutoFeatureExtractor

    return AutoFeatureExtractor.from_pretrained(folder, **_OFFLINE)
