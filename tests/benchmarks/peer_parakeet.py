"""Parakeet in transformers, as the peer and as the reference, and seeded checkpoints for both."""

import json
import string
import warnings

import torch

RATE = 16000
MODEL = "nvidia/parakeet-tdt-0.6b-v3"
REAL_SHAPE = {
    "vocab_size": 8193,
    "decoder_hidden_size": 640,
    "encoder_config": {
        "num_mel_bins": 128,
        "attention_bias": False,
        "convolution_bias": False,
        "scale_input": False,
    },
}


class Transformers:
    def __init__(self, checkpoint, device="cpu", dtype=torch.float32, compiled=False):
        import transformers

        transformers.logging.set_verbosity_error()
        warnings.filterwarnings("ignore", "Using the model-agnostic default")
        self.processor = transformers.AutoProcessor.from_pretrained(checkpoint)
        self.model = transformers.ParakeetForTDT.from_pretrained(checkpoint, dtype=dtype).to(device)
        for layer in self.model.encoder.layers if compiled else ():
            layer.compile(dynamic=True)
        if device != "cpu":
            # Its own argument `device` leaves the samples behind, and so fails.
            extractor = self.processor.feature_extractor
            extract = extractor._torch_extract_fbank_features
            extractor._torch_extract_fbank_features = lambda samples, _: extract(
                samples.to(device), device
            ).cpu()

    def features(self, recordings):
        inputs = self.processor.feature_extractor(list(recordings), sampling_rate=RATE, return_tensors="pt")
        return inputs.to(self.model.device, self.model.dtype)

    def generate(self, recordings):
        with torch.inference_mode():
            return self.model.generate(**self.features(recordings), return_dict_in_generate=True)

    def transcribe(self, recordings, language=None):
        return self.processor.batch_decode(
            self.generate(recordings).sequences.cpu(), skip_special_tokens=True
        )

    def words(self, samples):
        """Its tokens' times, joined at the spaces into the shape of our `words`."""
        output, words = self.generate([samples]), []
        _, (tokens,) = self.processor.decode(
            output.sequences, durations=output.durations, skip_special_tokens=True
        )
        for token in tokens:
            if token["token"].startswith(" ") or not words:
                words.append({"word": "", "start": token["start"]})
            words[-1] |= {"word": words[-1]["word"] + token["token"].strip(), "end": token["end"]}
        return words


def save_seeded(folder, shape, adjust, device="cpu"):
    """A checkpoint in the published layout. `adjust(model)` may change its random weights."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import ParakeetForTDT, ParakeetTDTConfig

    blank = shape["vocab_size"] - 1
    config = ParakeetTDTConfig(blank_token_id=blank, pad_token_id=1, **shape)
    with torch.random.fork_rng(), torch.device(device), torch.no_grad():
        torch.manual_seed(0)
        adjust(model := ParakeetForTDT(config))
    # As in the published one: the head's last outputs are durations, and no tokens.
    model.generation_config.suppress_tokens = [blank + 1 + at for at in range(len(config.durations))]
    model.generation_config.decoder_start_token_id = blank
    model.save_pretrained(folder)
    letters = string.ascii_lowercase + "жщλω"
    names = ["<unk>", "<pad>", *(f"{'▁' * (n % 3 > 0)}{letters[n % 30]}{n}" for n in range(2, blank))]
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, []))
    tokenizer.add_special_tokens(["<unk>", "<pad>", "<blank>"])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    extractor = {
        "feature_extractor_type": "ParakeetFeatureExtractor",
        "feature_size": config.encoder_config.num_mel_bins,
    }
    files = {
        "tokenizer_config.json": {"tokenizer_class": "ParakeetTokenizer", "pad_token": "<pad>"},
        "processor_config.json": {"processor_class": "ParakeetProcessor", "feature_extractor": extractor},
    }
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings))
    (folder / "README.md").write_text("---\nlanguage:\n- en\n- de\n- ru\n- el\n---\n")
    return folder


def at_a_speakers_pace(model):
    """A token every 160 ms, a little more than in read English, whatever the sound and the rounding."""
    head, tokens = model.joint.head, model.config.vocab_size
    # As sure of each as the real weights are of plain speech.
    head.weight[:tokens] *= 200
    head.bias[tokens + 2] = 100
    head.bias[[0, 1, tokens - 1]] = -10000
