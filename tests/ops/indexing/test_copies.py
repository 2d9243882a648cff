import torch

import brotensor_torch as bt
from tests.support.contract import assert_expected_inline, contract


def test_the_parts_of_a_split_are_copies():
    x = torch.ones(4, 2)
    bt.split_rows(x, [4])[0].zero_()
    assert x.all()


def test_stretches_that_interleave_in_one_tensor_may_be_copied():
    x = torch.arange(8)
    assert bt.copy_d2d_strided(x, 0, 4, x, 2, 4, 2, 2).tolist() == [0, 1, 0, 1, 4, 5, 4, 5]
    assert bt.copy_d2d(torch.arange(9), 7, x[2:], 1, 2).tolist() == [0, 7, 8, 5, 4, 5]


def test_channels_last_images_stay_so():
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert bt.concat_nchw_channels([image, image]).is_contiguous(memory_format=torch.channels_last)


def test_contracts():
    names = "concat_rows", "concat_batched_rows", "concat_nchw_channels", "split_rows", "copy_d2d", "copy_d2d_strided"
    assert_expected_inline(
        "\n".join(map(contract, names)),
        """\
brotensor::concat_rows(Tensor[] parts) -> Tensor
parts must hold a tensor, got []
parts must have a dimension 0, got shape []
parts must have shape [3, 3], got [3, 2]
parts must have shape [2, 2], got [2]
parts must be float32, float16 or bfloat16 beside float32 parts, got int64
brotensor::concat_batched_rows(Tensor[] parts) -> Tensor
parts must hold a tensor, got []
parts must have a dimension -1, got shape []
parts must have shape [2, 2], got [3, 2]
parts must have shape [2, 2], got [2]
parts must be float32, float16 or bfloat16 beside float32 parts, got int64
brotensor::concat_nchw_channels(Tensor[] parts) -> Tensor
parts must hold a tensor, got []
parts must have a dimension 1, got shape []
parts must have shape [2, 2], got [3, 2]
parts must have shape [2, 2], got [2]
parts must be float32, float16 or bfloat16 beside float32 parts, got int64
brotensor::split_rows(Tensor x, SymInt[] sizes) -> Tensor[]
x must have at least one dimension, got shape []
sizes must be counts that add up to the 7 rows, got [2, 4]
sizes must be counts that add up to the 7 rows, got [8, -1]
brotensor::copy_d2d(Tensor src, SymInt src_offset, Tensor(a!) dst, SymInt dst_offset, SymInt count) -> ()
src must be float32, float16 or bfloat16 beside float32 dst, got int64
src_offset must not be negative, got -1
src_offset must leave room in the 36 elements of src for 1 by 23, got 9223372036854775807
dst_offset must leave room in the 30 elements of dst for 1 by 23, got 29
dst is written, so its elements must not share memory, got strides [0, 1]
dst is written, so it must not share memory with src
count must not be negative, got -1
brotensor::copy_d2d_strided(Tensor src, SymInt src_offset, SymInt src_pitch, Tensor(a!) dst, SymInt dst_offset, SymInt dst_pitch, SymInt width, SymInt height) -> ()
src must be float32, float16 or bfloat16 beside float32 dst, got int64
src_offset must not be negative, got -1
src_offset must leave room in the 36 elements of src for 4 by 5, got 9223372036854775807
dst_offset must leave room in the 30 elements of dst for 4 by 5, got 29
dst is written, so its elements must not share memory, got strides [0, 1]
dst is written, so it must not share memory with src
src_offset must leave room in the 36 elements of src for 4 by 5, got 3
dst_pitch must be at least the width, which is 5, got 4
height must not be negative, got -1""",
    )
