"""The runners for pictures and speech on seeded weights, against transformers."""

import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import msr_framework as msr
from msr_framework import testing
from msr_transformers import _detr

NAMES = ["cat", "dog", "cup", "kite"]
MASKED = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}


def pipeline(task, folder):
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    run = transformers.pipeline(task, str(folder), image_processor=processor, device="cpu")
    return lambda picture, **options: run(Image.fromarray(picture.numpy()), **options)


@pytest.fixture
def detector(checkpoint):
    return checkpoint("yolos", "ForObjectDetection", labels=NAMES)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_a_pictures_labels_are_the_pipelines(kind, checkpoint, stage, pictures):
    folder = checkpoint(kind, "ForImageClassification", labels=NAMES)
    theirs, requests = pipeline("image-classification", folder), [{"image": picture} for picture in pictures]
    exact = stage("classify_image", folder, precision="fp32", top=3).run_many(requests)
    for picture, ours, rounded in zip(
        pictures, exact, stage("classify_image", folder).run_many(requests), strict=True
    ):
        wanted = theirs(picture, top_k=3)
        assert ours.values == {
            "label": wanted[0]["label"],
            "scores": [pytest.approx(it, abs=1e-4) for it in wanted],
        }
        assert rounded.values["scores"][0]["score"] == pytest.approx(wanted[0]["score"], abs=0.02)


def test_objects_are_the_pipelines_best_first_and_each_has_its_crop(detector, stage, pictures):
    theirs = pipeline("object-detection", detector)
    detect = stage("detect", detector, precision="fp32", threshold=0.1)
    for picture, outcome in zip(pictures, detect.run_many([{"image": it} for it in pictures]), strict=True):
        wanted, (height, width, _) = (
            sorted(theirs(picture, threshold=0.1), key=lambda it: -it["score"]),
            picture.shape,
        )
        assert wanted
        for found, crop, other in zip(
            outcome.values["objects"], outcome.values["crops"], wanted, strict=True
        ):
            box = [
                min(max(it, 0), most)
                for it, most in zip(other["box"].values(), [width, height] * 2, strict=True)
            ]
            assert found == other | {
                "score": pytest.approx(other["score"], abs=1e-4),
                "box": pytest.approx(box, abs=1),
            }
            left, top, right, bottom = found["box"]
            assert crop.numel() and torch.equal(crop, picture[top:bottom, left:right])


def test_detr_gets_transformers_resnet_in_place_of_timms():
    published = {"model_type": "detr", "backbone": "resnet50", "dilation": False}
    with torch.device("meta"):
        model = transformers.DetrForObjectDetection(
            transformers.AutoConfig.for_model(**_detr.without_timm(published))
        )
    names = ["conv1.weight", "bn1.running_var", "layer3.5.bn2.bias", "layer4.0.downsample.0.weight"]
    shapes = [model.state_dict()[_detr.renamed(f"model.backbone.model.{name}")].shape for name in names]
    assert shapes == [(64, 3, 7, 7), (64,), (256,), (2048, 1024, 1, 1)]
    for other in (
        {"dilation": True},
        {"backbone": "resnext50"},
        {"backbone_config": {"model_type": "resnet"}},
    ):
        assert _detr.without_timm(published | other) is None


def test_no_objects_are_empty_lists_and_a_sliver_is_refused(detector, stage, pictures):
    detect = stage("detect", detector, threshold=1.0)
    assert detect.run({"image": pictures[0]}).values == {"objects": [], "crops": []}
    for shape in ((1, 300), (0, 0)):
        with pytest.raises(msr.Refused, match=f"the picture is {shape[1]} x {shape[0]}"):
            detect.run({"image": torch.zeros(*shape, 3, dtype=torch.uint8)})
    with pytest.raises(msr.RequestFailed, match="a picture of 150 x 1 cannot be scaled"):
        detect.run({"image": torch.zeros(1, 150, 3, dtype=torch.uint8)})


@pytest.mark.parametrize(
    ("kind", "head", "settings"),
    [("wav2vec2", "ForCTC", {}), ("wav2vec2", "ForCTC", MASKED), ("moonshine", "ForSpeechSeq2Seq", {})],
)
def test_a_transcript_is_transformers_in_any_batch(
    kind, head, settings, checkpoint, stage, reference, sounds
):
    folder = checkpoint(kind, head, **settings)
    theirs, extract = reference(folder, head), transformers.AutoFeatureExtractor.from_pretrained(folder)
    outcomes = stage("transcriber", folder, precision="fp32").run_many([{"audio": it} for it in sounds])
    for sound, outcome in zip(sounds, outcomes, strict=True):
        inputs = extract(sound.samples.numpy(), sampling_rate=16000, return_tensors="pt")
        if head == "ForCTC":
            wanted = theirs.tokenizer.decode(theirs.model(**inputs).logits[0].argmax(-1))
        else:
            row = theirs.model.generate(**inputs, max_new_tokens=round(12 * (sound.duration + 1)))[0]
            wanted = theirs.tokenizer.decode(row, skip_special_tokens=True)
            assert ("unreliable_seconds" in outcome.diagnostics) == (row[-1] != 2)
        assert wanted and outcome.values["text"] == wanted


def test_a_long_recording_is_cut_at_its_pauses_and_streams(checkpoint, stage):
    transcriber, rate = stage("transcriber", checkpoint("wav2vec2", "ForCTC")), 8000
    samples = 0.1 * torch.randn(2, 40 * rate, generator=torch.Generator().manual_seed(0))
    for second in (15, 33):
        samples[:, second * rate - 800 : second * rate + 800] = 0
    outcome = transcriber.run({"audio": msr.Audio(samples, rate)})
    parts = [{"audio": msr.Audio(part, rate)} for part in samples.tensor_split([15 * rate, 33 * rate], 1)]
    assert outcome.values["text"] == " ".join(it.values["text"] for it in transcriber.run_many(parts))
    assert len(outcome.chunks["text"]) == 3 and outcome.diagnostics["audio_seconds"] == 40


def test_what_a_recogniser_cannot_honour_is_refused(checkpoint, stage, sounds):
    transcriber = stage("transcriber", checkpoint("wav2vec2", "ForCTC"), languages=["en"], max_seconds=2)
    plain = transcriber.run({"audio": sounds[0]}).values
    neutral = {"language": "EN", "transcription": {"task": "transcribe", "temperature": 0.0, "prompt": None}}
    assert transcriber.run({"audio": sounds[0], **neutral}).values == plain
    for samples in (torch.zeros(16000), torch.ones(10), torch.zeros(0)):
        assert transcriber.run({"audio": msr.Audio(samples, 16000)}).values["text"] == ""
    odd = [{"audio": msr.Audio(sounds[0].samples[: 2 * rate], rate)} for rate in (1, 7, 7999)]
    assert [it.diagnostics["audio_seconds"] for it in transcriber.run_many(odd)] == [2, 2, 2]
    for inputs, message in (
        ({"language": "de"}, "cannot be set to the language 'de'"),
        ({"transcription": {"timestamps": "word"}}, "cannot honour transcription.timestamps"),
        ({"transcription": {"beams": 2}}, "unknown transcription key 'beams'"),
        ({"audio": msr.Audio(torch.ones(24), 8)}, "lasts 3.0 s"),
        ({"audio": msr.Audio(torch.full([16000], torch.nan), 16000)}, "not finite"),
    ):
        with pytest.raises((msr.Refused, msr.RequestFailed), match=message):
            transcriber.run({"audio": sounds[0]} | inputs)


def test_each_keeps_the_contract(checkpoint, detector, runners, pictures, sounds):
    images, audios = [{"image": it} for it in pictures[:3]], [{"audio": it} for it in sounds[:3]]
    for name, folder, examples in (
        ("classify_image", checkpoint("vit", "ForImageClassification", labels=NAMES), images),
        ("detect", detector, images),
        ("transcriber", checkpoint("wav2vec2", "ForCTC", **MASKED), audios),
    ):
        options = {"artifact": folder, "config": {"precision": "fp32"}, "tolerance": 1e-4}
        testing.check_conformance(runners[name], examples, **options)
