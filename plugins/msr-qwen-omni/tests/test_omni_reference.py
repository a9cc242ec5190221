"""The whole topology against transformers' generate."""

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")]
NAMES = ["text", "history", "audio", "image", "all"]


@pytest.fixture(scope="module")
def engine(load):
    with load() as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(reference, requests):
    return {name: greedy(reference, request) for name, request in requests.items()}


def greedy(reference, request, **options):
    inputs = reference.inputs(**request)
    return inputs["input_ids"].shape[1], *reference.generate(
        inputs, 10, 14, talker_do_sample=False, **options
    )


def assert_same(reply, expected, reference):
    prompt_tokens, tokens, codes, waveform = expected
    assert reply.diagnostics["thinker"]["prompt_tokens"] == prompt_tokens
    assert reply.diagnostics["thinker"]["completion_tokens"] == len(tokens)
    assert reply.text == reference.tokenizer.decode(tokens, skip_special_tokens=True)
    assert reply.codes == codes.tolist()
    torch.testing.assert_close(reply.samples, waveform, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_greedy_text_codes_and_waveform_equal_generate(name, engine, together, requests, expected, reference):
    assert_same(together(engine, [requests[name]])[0], expected[name], reference)


def test_more_requests_than_slots_each_equal_generate(engine, together, requests, expected, reference):
    assert len({str(codes) for _, _, codes, _ in expected.values()}) == len(NAMES)
    for name, reply in zip(NAMES * 2, together(engine, [requests[name] for name in NAMES * 2]), strict=True):
        assert_same(reply, expected[name], reference)


def test_a_reused_start_with_media_is_spoken_as_generate_speaks_it(load, together, requests, reference):
    first = requests["image"] | {"audio": requests["audio"]["audio"], "prompt": "What is this? " * 3}
    other_words, other_image = (
        first | {"prompt": "What is this? " * 2},
        first | {"image": 255 - first["image"]},
    )
    # As many squares, and so the same tokens, but in rows of another length.
    turned = first | {"image": first["image"].transpose(0, 1)}
    with load() as engine:
        for request, cached in ((first, 0), (other_words, 128), (other_image, 0), (turned, 0)):
            (reply,) = together(engine, [request])
            assert reply.diagnostics["thinker"]["cached_tokens"] == cached
            assert_same(reply, greedy(reference, request), reference)


def test_requests_that_share_too_small_a_cache_each_equal_generate(
    load, together, requests, expected, reference
):
    with load({"stages.thinker.config.max_seq": 128, "stages.thinker.config.cache_tokens": 128}) as engine:
        for name, reply in zip(NAMES, together(engine, [requests[name] for name in NAMES]), strict=True):
            assert_same(reply, expected[name], reference)


def test_another_speaker_equals_generate(engine, together, requests, expected, reference):
    (reply,) = together(engine, [requests["text"] | {"speech": {"speaker": "Chelsie", "speed": 1.0}}])
    assert_same(reply, greedy(reference, requests["text"], speaker="Chelsie"), reference)
    assert reply.codes != expected["text"][2].tolist()


def test_a_reply_and_speech_that_end_by_themselves_equal_generate(
    seeded, save_checkpoint, load, together, requests, expected
):
    model = seeded.make_model(seeded.make_config())
    folder = save_checkpoint(model)
    reference = seeded.Reference(model, folder)

    def end_at(head, token, eos):
        head.weight[eos] = head.weight[token] * 1.001

    end_at(model.thinker.lm_head, expected["text"][1][5], model.config.im_end_token_id)
    firsts = greedy(reference, requests["text"])[2][:, 0].tolist()
    late = max(set(firsts), key=firsts.index)
    end_at(model.talker.codec_head, late, model.config.talker_config.codec_eos_token_id)
    seeded.save_weights(model, folder)
    with load(artifact=folder) as engine:
        (reply,) = together(engine, [requests["text"]])
    assert_same(reply, greedy(reference, requests["text"]), reference)
    assert reply.diagnostics["thinker"]["stop_reason"] == reply.diagnostics["talker"]["stop_reason"] == "stop"
    assert reply.diagnostics["talker"]["frames"] > reply.diagnostics["thinker"]["completion_tokens"]
