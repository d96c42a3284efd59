import numpy as np
import pytest
import torch

from megatron_dhp import DHPError, Frame, LoadedSample, megatron_samples


def batch(*masks, **more):
    mask = torch.tensor(masks, dtype=torch.float32)
    tokens = torch.arange(mask.numel()).view(mask.shape)
    return {"tokens": tokens, "labels": tokens + 1, "loss_mask": mask, **more}


def pieces(item, column="tokens"):
    return [sample.columns[column].tolist() for sample in megatron_samples(item)]


def test_rows_are_cut_at_their_bounds_and_lose_their_padding():
    item = batch([0, 1, 0, 0, 1, 0], [1, 0, 0, 0, 0, 0], cu_seqlens=torch.tensor([[0, 3, 6, 6], [0, 2, 6, 6]]))
    assert pieces(item) == [[0, 1], [3, 4], [6]]
    assert pieces(item, "labels") == [[1, 2], [4, 5], [7]]
    assert pieces(item, "position_ids") == [[0, 1], [0, 1], [0]]


def test_padded_bounds_win_over_real_ones():
    bounds = {"cu_seqlens": torch.tensor([[0, 2, 4]]), "cu_seqlens_padded": torch.tensor([[0, 3, 6]])}
    assert pieces(batch([1, 1, 0, 1, 1, 0], **bounds)) == [[0, 1], [3, 4]]


def test_a_list_of_unbatched_samples_keeps_its_further_columns():
    sample = {"tokens": [5, 6, 7], "labels": [6, 7, 8], "loss_mask": [1, 1, 0], "weight": np.array([0.5, 2, 0])}
    assert pieces([sample, sample], "weight") == [[0.5, 2]] * 2


def test_a_size_counts_the_rows_with_any_weight_in_the_loss():
    item = batch([0, 0.5, 0, 2, 0, 1], [0, 0, 0, 0, 0, 0], cu_seqlens=torch.tensor([[0, 4, 6]] * 2))
    assert [sample.size for sample in megatron_samples(item)] == [(4, 0, 0, 2), (2, 0, 0, 1), (1, 0, 0, 0)]


def test_a_row_without_loss_is_still_a_sample():
    assert pieces(batch([0, 0, 0])) == [[0]]


def test_a_padded_row_of_length_one_is_not_mistaken_for_its_metadata():
    item = batch([1], [1], dataset_id=torch.tensor([3, 4]), max_seqlen=torch.tensor([1, 1]))
    assert [set(sample.columns) for sample in megatron_samples(item)] == [
        {"tokens", "labels", "loss_mask", "position_ids"}
    ] * 2


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"input_ids": [1]}, "a dict with the keys input_ids"),
        (torch.zeros(3), "yields Tensor"),
        (batch([1, 1], images=torch.zeros(1, 3, 4, 4)), "images is no value for each token"),
        (batch([1, 1], pixel_values=torch.zeros(8, 12)), "pixel_values is no value for each token"),
        (batch([1, 1], videos=[torch.zeros(3, 4, 4)]), "videos is no value for each token"),
        (batch([1, 1], attention_mask=torch.zeros(1, 1, 2, 2, dtype=torch.bool)), "not causal within whole documents"),
        (batch([1, 1], labels=torch.zeros(1, 3)), "labels"),
    ],
)
def test_items_that_cannot_be_cut_are_refused(item, message):
    with pytest.raises(DHPError, match=message):
        pieces(item)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"columns": {"tokens": [1, 2]}}, "lacks the columns labels, loss_mask"),
        ({"columns": {"tokens": [1, 2], "labels": [1], "loss_mask": [1, 1]}}, "its column labels has the shape"),
        ({"frames": [Frame(0, 1, 4, (1, 2, 2))]}, "1 frames and 0 pixel tensors"),
        ({"frames": [Frame(1, 2, 4, (1, 2, 2))], "pixels": [torch.zeros(4)]}, "lies outside them"),
    ],
)
def test_a_faulty_sample_is_named(change, message):
    columns = {"tokens": [1, 2], "labels": [2, 3], "loss_mask": [1, 1]}
    with pytest.raises(DHPError, match=f"clip-7 .*{message}"):
        LoadedSample(**{"columns": columns, "name": "clip-7"} | change)
