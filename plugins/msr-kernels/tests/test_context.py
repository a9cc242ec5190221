import pytest
import torch
import torch.nn.functional as F

from msr_kernels.attention import Context


def seeded(tokens, positions, heads=3, width=64):
    generator = torch.Generator().manual_seed(tokens + positions)
    queries = torch.randn(tokens, heads, width, generator=generator)
    keys, values = torch.randn(positions, 2, heads, width, generator=generator).unbind(1)
    return queries, keys, values


def error(queries, keys, values, bias=None):
    by_head = (part.transpose(0, 1).float() for part in (queries, keys, values))
    wanted = F.scaled_dot_product_attention(*by_head, bias).transpose(0, 1)
    found = Context(keys, values).attend(queries, bias)
    assert (found.shape, found.dtype) == (queries.shape, queries.dtype)
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize(
    ("tokens", "positions", "width"),
    [(1, 1, 64), (1, 700, 64), (130, 257, 72), (25, 512, 5), (3, 40, 512), (2, 9, 520)],
)
def test_any_size_is_close_to_torchs_attention(code, tokens, positions, width):
    assert error(*seeded(tokens, positions, width=width)) < 0.015


def test_an_offset_or_a_large_channel_costs_no_accuracy(code):
    queries, keys, values = seeded(20, 300)
    keys[..., 3] *= 100
    queries[..., 3] /= 100
    assert error(queries, keys + 30, values) < 0.015


def test_sharp_and_flat_attention_are_both_close(code):
    queries, keys, values = seeded(20, 1500)
    assert error(queries * 4, keys, values) < 0.03
    assert error(queries * 0, keys, values) < 0.015


@pytest.mark.parametrize("each", [False, True])
def test_a_bias_weighs_positions_and_may_hide_whole_stretches(code, each):
    queries, keys, values = seeded(100, 800)
    bias = torch.randn(100, 800, generator=torch.Generator().manual_seed(0))
    bias[::2, :300] = bias[1::2, 400:] = -torch.inf
    assert error(queries, keys, values, bias if each else bias[0]) < 0.015


def test_other_floats_and_strides_are_taken():
    queries, keys, values = seeded(9, 50)
    assert error(queries.bfloat16(), keys.bfloat16(), values.bfloat16()) < 0.015
    assert (
        error(queries.mT.contiguous().mT, keys.transpose(0, 1).contiguous().transpose(0, 1), values) < 0.015
    )


def test_a_querys_result_does_not_depend_on_the_others():
    queries, keys, values = seeded(200, 300)
    context = Context(keys, values)
    whole = context.attend(queries)
    for rows in (slice(0, 1), slice(90, 103), slice(5, 5)):
        assert torch.equal(context.attend(queries[rows]), whole[rows])


@pytest.mark.parametrize("part", range(3))
def test_a_value_that_is_not_a_number_shows_in_its_head(code, part):
    parts = seeded(4, 300)
    parts[part][2, 1, 7] = torch.nan
    queries, keys, values = parts
    assert Context(keys, values).attend(queries)[2].isnan().any(1).tolist() == [False, True, False]


def test_a_mistake_is_named():
    queries, keys, values = seeded(4, 30)
    with pytest.raises(ValueError, match=r"must be alike.*\[29, 3, 64\]"):
        Context(keys, values[1:])
    with pytest.raises(ValueError, match="none of these 0"):
        Context(keys[:0], values[:0])
    with pytest.raises(ValueError, match=r"3, 64\].*\[4, 2, 64\]"):
        Context(keys, values).attend(queries[:, :2])
    with pytest.raises(ValueError, match=r"bias.*\[30\] or \[4, 30\]"):
        Context(keys, values).attend(queries, torch.zeros(31))
    with pytest.raises(RuntimeError, match="inference only"):
        Context(keys, values).attend(queries.requires_grad_())
