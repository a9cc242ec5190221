"""Qwen3-Omni with seeded random weights, tiny or of the published size, and its published files."""

import json

import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    AutoTokenizer,
    Qwen2VLImageProcessorPil,
    Qwen3OmniMoeConfig,
    Qwen3OmniMoeForConditionalGeneration,
    WhisperFeatureExtractor,
)
from transformers.models.qwen3_omni_moe.processing_qwen3_omni_moe import _get_feat_extract_output_lengths

CONTROLS = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
CONTROLS += ["audio_start", "audio_end", "audio_pad", "tts_pad", "tts_bos", "tts_eos"]
ROLES = ["system", "user", "assistant"]
MERGES = [(role[:n], role[n]) for role in ROLES for n in range(1, len(role))]
PIECES = [*sorted(ByteLevel.alphabet()), *(left + right for left, right in MERGES)]
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
PREPROCESSOR = {
    "feature_extractor_type": "WhisperFeatureExtractor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "processor_class": "Qwen3OmniMoeProcessor",
    **{"feature_size": 128, "hop_length": 160, "n_fft": 400, "sampling_rate": 16000},
    **{"n_samples": 4800000, "nb_max_frames": 30000},
    **{
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "min_pixels": 3136,
        "max_pixels": 12845056,
    },
    **{"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
}


def make_config(full_size=False):
    """The published values, but for token ids and, unless `full_size`, for sizes."""

    def size(tiny, published):
        return published if full_size else tiny

    def decoder(hidden, layers, heads, kv_heads, inner, vocab, **more):
        rope = {"rope_type": "default", "rope_theta": 1e6}
        return {
            **{"hidden_size": hidden, "num_hidden_layers": layers, "intermediate_size": inner},
            **{"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size(32, 128)},
            **{"vocab_size": vocab, "max_position_embeddings": 65536},
            **{"rope_parameters": rope | ({"mrope_section": size([6, 5, 5], [24, 20, 20])} if more else {})},
            **more,
        }

    def experts(chosen, inner):
        counts = {"num_experts": size(8, 128), "num_experts_per_tok": chosen}
        return counts | {"moe_intermediate_size": inner, "norm_topk_prob": True}

    vocab, wide, narrow = size(512, 152064), size(64, 2048), size(32, 1024)
    codebook, groups = size(256, 2048), size(4, 16)
    ids = {name: vocab - len(CONTROLS) + index for index, name in enumerate(CONTROLS)}
    media = {f"{name}_token_id": ids[f"{name}_pad"] for name in ("audio", "image", "video")}
    media |= {f"{name}_token_id": ids[name] for name in ("vision_start", "audio_start")}
    media |= {"position_id_per_seconds": 13}
    hearing = {"d_model": size(32, 1280), "encoder_layers": size(2, 32), "output_dim": wide}
    hearing |= {"encoder_attention_heads": size(2, 20), "encoder_ffn_dim": size(64, 5120)}
    vision = {"hidden_size": size(32, 1152), "depth": size(3, 27), "out_hidden_size": wide}
    vision |= {"num_heads": size(2, 16), "intermediate_size": size(64, 4304)}
    thinker = decoder(
        wide, size(4, 48), size(4, 32), size(2, 4), 768, vocab, **experts(size(3, 8), size(48, 768))
    )
    talker = decoder(
        narrow, size(2, 20), size(4, 16), 2, wide, codebook + 1024, **experts(size(2, 6), size(16, 384))
    )
    predictor = decoder(narrow, size(2, 5), size(4, 16), size(2, 8), 3 * narrow, codebook)
    codec = {"pad_id": 100, "bos_id": 101, "eos_token_id": 102, "nothink_id": 107}
    codec |= {"think_bos_id": 108, "think_eos_id": 109}
    return Qwen3OmniMoeConfig(
        thinker_config={
            "audio_config": hearing | {"downsample_hidden_size": size(8, 480)},
            "vision_config": vision | {"deepstack_visual_indexes": size([0, 1], [8, 16, 24])},
            "text_config": thinker,
            **media,
        },
        talker_config={
            "text_config": talker | {"shared_expert_intermediate_size": size(48, 768)},
            "code_predictor_config": predictor | {"num_code_groups": groups},
            "speaker_id": {"chelsie": codebook + 253, "ethan": codebook + 254, "aiden": codebook + 255},
            **{"num_code_groups": groups, "thinker_hidden_size": wide, "accept_hidden_layer": size(3, 24)},
            **{f"codec_{name}": codebook + offset for name, offset in codec.items()},
            **{"spatial_merge_size": 2, **media},
        },
        code2wav_config={
            **{"codebook_size": codebook, "num_quantizers": groups, "decoder_dim": size(64, 1536)},
            **{"hidden_size": narrow, "intermediate_size": 3 * narrow, "num_hidden_layers": size(2, 8)},
            **{"num_attention_heads": size(2, 16), "num_key_value_heads": size(2, 16)},
            "sliding_window": size(24, 72),
        },
        **{f"{name}_token_id": ids[name] for name in ("im_start", "im_end", "tts_pad", "tts_bos", "tts_eos")},
        **{f"{role}_token_id": PIECES.index(role) for role in ROLES},
    )


def make_model(config, device="cpu", dtype=torch.float32):
    """Its replies are whole words, and neither they nor their speech end before a limit."""
    torch.manual_seed(0)
    with torch.device(device):
        model = Qwen3OmniMoeForConditionalGeneration._from_config(config, dtype=dtype)
    model.eval().requires_grad_(False)
    # transformers' own starting values are so small or so uniform that a misplaced weight would not show.
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            is_gain = name.endswith(("weight", "gamma", "scale"))
            weight.normal_(1.0 if is_gain else 0.0, 0.1)
        elif "embed" in name and "patch" not in name:
            weight.normal_(0, 1)
        else:
            inputs = weight.shape[-1] if "experts" in name else weight[0].numel()
            weight.normal_(0, (0.5 if "code2wav.decoder" in name else 1) * inputs**-0.5)
    model.thinker.lm_head.weight[: len(PIECES)] = 0
    model.thinker.lm_head.weight[-len(CONTROLS) :] = 0
    model.talker.codec_head.weight[config.talker_config.codec_eos_token_id] = 0
    return model


def published_names(model):
    """The model's own tensors, with its experts still stacked."""
    renamed = {"thinker.model.language_model.": "thinker.model."}
    renamed |= {f"thinker.model.{tower}.": f"thinker.{tower}." for tower in ("audio_tower", "visual")}
    tensors = {}
    for name, tensor in model.state_dict().items():
        for old, new in renamed.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    return tensors


def save_weights(model, folder):
    """In shards, with a matrix for each expert."""
    shards = {}
    for name, tensor in published_names(model).items():
        owner = next(
            n for n, part in enumerate(["audio_tower", "visual", "thinker", "talker", ""]) if part in name
        )
        shard = shards.setdefault(f"model-{owner + 1:05}-of-00005.safetensors", {})
        stem, _, matrix = name.rpartition(".")
        if not stem.endswith(".experts"):
            shard[name] = tensor
            continue
        parts = matrix.split("_")[:-1]
        for expert, stacked in enumerate(tensor):
            for part, piece in zip(parts, stacked.chunk(len(parts)), strict=True):
                shard[f"{stem}.{expert}.{part}_proj.weight"] = piece.clone()
    for file, shard in shards.items():
        save_file(shard, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file, shard in shards.items() for name in shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def as_published(settings):
    """One level of config.json, in the spelling of transformers 4."""
    if (rope := settings.pop("rope_parameters", None)) and rope["rope_type"] == "default":
        settings["rope_theta"] = rope.pop("rope_theta")
        more = {"interleaved": True, "type": "default"}
        settings["rope_scaling"] = rope | more if "mrope_section" in rope else None
    if "num_local_experts" in settings:
        settings["num_experts"] = settings.pop("num_local_experts")
    return settings


def save_settings(config, folder):
    """Everything but the weights. Like the published folder, this one has no tokenizer.json."""
    words = config.thinker_config.text_config.vocab_size - len(PIECES) - len(CONTROLS)
    vocab = [*PIECES, *(f"Ġw{n}" for n in range(words))]
    added = {len(vocab) + n: {"content": f"<|{name}|>", "special": True} for n, name in enumerate(CONTROLS)}
    tokenizer = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": added,
    }
    files = {
        "config.json": json.loads(config.to_json_string(), object_hook=as_published),
        "vocab.json": {piece: index for index, piece in enumerate(vocab)},
        "tokenizer_config.json": tokenizer,
        "chat_template.json": {"chat_template": TEMPLATE},
        "preprocessor_config.json": PREPROCESSOR,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "merges.txt").write_text("".join(f"{left} {right}\n" for left, right in MERGES))


class Reference:
    """transformers' `generate`, fed as its processor feeds it. The processor itself needs torchvision."""

    def __init__(self, model, folder):
        self.model = model
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self._features = WhisperFeatureExtractor.from_pretrained(folder)
        self._patches = Qwen2VLImageProcessorPil.from_pretrained(folder)
        # The talker looks here for a request with both audio and an image, and its own config lacks it.
        model.talker.config.audio_config = model.config.thinker_config.audio_config

    def inputs(self, prompt="", messages=(), audio=None, image=None):
        parts = [{"type": kind} for kind, given in (("image", image), ("audio", audio)) if given is not None]
        turn = {"role": "user", "content": [*parts, {"type": "text", "text": prompt}]}
        text = self.tokenizer.apply_chat_template(
            [*messages, turn], chat_template=TEMPLATE, tokenize=False, add_generation_prompt=True
        )
        inputs = {}
        if image is not None:
            inputs |= self._patches(image.numpy(), input_data_format="channels_last", return_tensors="pt")
            text = text.replace(
                "<|image_pad|>", "<|image_pad|>" * (int(inputs["image_grid_thw"].prod()) // 4)
            )
        if audio is not None:
            options = {"sampling_rate": 16000, "padding": True, "truncation": False, "return_tensors": "pt"}
            inputs |= self._features(audio.samples.numpy(), return_attention_mask=True, **options)
            inputs["feature_attention_mask"] = mask = inputs.pop("attention_mask")
            count = int(_get_feat_extract_output_lengths(mask.sum()))
            text = text.replace("<|audio_pad|>", "<|audio_pad|>" * count)
        inputs |= self.tokenizer(text, return_tensors="pt")
        return {name: tensor.to(self.model.device) for name, tensor in inputs.items()}

    def generate(self, inputs, tokens, frames, **options):
        """The reply's tokens, its `[frames, codes]` and its waveform."""
        codes = []
        hook = self.model.code2wav.register_forward_pre_hook(lambda _, given: codes.append(given[0][0].T))
        eos = self.model.config.im_end_token_id
        with hook:
            sequences, waveform = self.model.generate(
                **inputs,
                **{
                    "thinker_max_new_tokens": tokens,
                    "thinker_eos_token_id": eos,
                    "thinker_pad_token_id": eos,
                },
                # The talker's last token never becomes a frame.
                **{"talker_max_new_tokens": frames + 1, "talker_pad_token_id": 0, **options},
            )
        return sequences[0, inputs["input_ids"].shape[1] :].tolist(), codes[0].cpu(), waveform.flatten().cpu()
