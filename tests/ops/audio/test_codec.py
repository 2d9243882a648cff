import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import EncodecConfig
from transformers.models.encodec import modeling_encodec as encodec

import brotensor_torch as bt
from brotensor_torch._ops.audio import reference as codec
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves
from tests.support.processes import python


def test_vq_encode_picks_the_nearest_row_as_encodec_does(backend):
    theirs = encodec.EncodecEuclideanCodebook(EncodecConfig(codebook_size=256, codebook_dim=24)).to(backend.device)
    x, codebook = torch.randn(2, 70, 24, device=backend.device), theirs.embed.normal_()
    for function in (bt.vq_encode, codec.vq_encode):
        quantised, indices = function(x, codebook)
        assert torch.equal(indices, theirs.encode(x)) and torch.equal(quantised, theirs.decode(indices))
        assert torch.equal(indices.cpu(), torch.cdist(x.cpu().double(), codebook.cpu().double()).argmin(-1))


def test_a_tie_goes_to_the_lowest_index(backend):
    codebook = torch.full((1200, 2), 9.0, device=backend.device)
    codebook[[1199, 700, 77], 0], codebook[[78, 900], 1] = 1, 1
    assert bt.vq_encode(codebook.new_tensor([[0, 0], [9, 0], [9, 9]]), codebook)[1].tolist() == [77, 78, 0]


def test_the_gradient_passes_straight_through_and_the_codebook_is_detached(backend):
    x, codebook = leaves((5, 3), (4, 3), device=backend.device)
    bt.vq_encode(x, codebook)[0].backward(upstream := torch.randn_like(x))
    assert torch.equal(x.grad, upstream) and codebook.grad is None


def test_vq_encode_makes_no_table_of_distances():
    (grown,) = python(
        "import torch, brotensor_torch as bt\n"
        "from tests.support.processes import peak_bytes\n"
        "x, before = torch.randn(16384, 4), peak_bytes()\n"
        "bt.vq_encode(x, x)\n"
        "print(peak_bytes() - before)"
    )
    assert int(grown) < 2**25  # the table would take 2 ** 30


def test_fsq_reaches_every_code_in_bfloat16(backend):
    steps = torch.tensor([-3, -1.2, -0.8, -0.45, -0.15, 0, 0.15, 0.45, 0.8, 3])
    x = torch.cartesian_prod(steps, *[steps[[0, 3, 5, 7, 9]]] * 3).to(backend.device, torch.bfloat16)
    values, indices = bt.fsq_quantize(x, [8, 5, 5, 5])
    assert indices.unique().tolist() == list(range(1000))
    digits = indices.cpu()[:, None] // torch.tensor([1, 8, 40, 200]) % torch.tensor([8, 5, 5, 5])
    assert torch.equal(values.cpu(), (digits / torch.tensor([4, 2, 2, 2]) - 1).bfloat16())


def test_fsq_by_hand(backend):
    # With eps = 0, four levels are round(1.5 tanh(x + tan(1 / 3)) - 0.5) / 2, and three are round(tanh(x)).
    x = torch.tensor([[-9, 9], [-0.5, 0.6], [0, 0.5], [9, -0.6]], device=backend.device, requires_grad=True)
    for function in (bt.fsq_quantize, codec.fsq_quantize):
        values, indices = function(x, [4, 3], 0.0)
        assert values.tolist() == [[-1, 1], [-0.5, 1], [0, 0], [0.5, -1]] and indices.tolist() == [8, 9, 6, 3]
        smooth = torch.stack([0.75 * torch.tanh(x[:, 0] + 0.34625355), torch.tanh(x[:, 1])], 1)
        assert_same_function(values, smooth + (values - smooth).detach(), [x])


def test_residual_vq_is_encodecs_quantiser(backend):
    config = EncodecConfig(codebook_size=64, codebook_dim=16, target_bandwidths=[3.0])
    theirs, x = encodec.EncodecResidualVectorQuantizer(config), torch.randn(2, 16, 30)
    books = torch.stack([layer.codebook.embed.normal_().mul_(0.7**i) for i, layer in enumerate(theirs.layers)])
    ours = bt.nn.ResidualVQ(16, 64, len(books), device=backend.device)
    ours.load_state_dict({"codebooks": books})
    for stages in (None, 2):
        expected = theirs.encode(x)[:stages]
        quantised, codes, _ = ours(x.to(backend.device), stages)
        assert torch.equal(codes.cpu(), expected.transpose(0, 1)) and quantised.is_contiguous()
        assert torch.equal(ours.encode(x.to(backend.device), stages), codes)
        assert_close((quantised.cpu(), ours.decode(codes).cpu()), (theirs.decode(expected),) * 2)


def test_residual_vqs_loss_and_gradients():
    module, (x,) = bt.nn.ResidualVQ(3, 8, 2, commitment=0.3), leaves((2, 3, 9))
    for function in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
        quantised, codes, loss = function(x)
        first, second = (module.codebooks[i][codes[:, i]].mT for i in range(2))
        expected = sum(
            F.mse_loss(chosen, given.detach()) + 0.3 * F.mse_loss(given, chosen.detach())
            for given, chosen in ((x, first), (x - first.detach(), second))
        )
        assert_same_function((quantised, loss), (x + (first + second - x).detach(), expected), [x, module.codebooks])


def test_residual_vq_keeps_a_half_residual_in_float32():
    module, x = bt.nn.ResidualVQ(4, 32, 6, dtype=torch.bfloat16), torch.randn(2, 4, 200).bfloat16()
    quantised, codes, loss = module(x)
    assert (quantised.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(quantised, module.decode(codes)) and torch.equal(codes, module.float().encode(x.float()))


def test_the_stored_format():
    assert {key: t.shape for key, t in bt.nn.ResidualVQ(3, 8, 2).state_dict().items()} == {"codebooks": (2, 8, 3)}


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda module: bt.nn.ResidualVQ(3, 0, 2), "codebook_size must be"),
        (lambda module: bt.nn.ResidualVQ(3, 8, 2, commitment=-1), "commitment must be"),
        (lambda module: module(torch.zeros(2, 5, 3)), r"x must be floating \[N, 3, T\]"),
        (lambda module: module.encode(torch.zeros(2, 3, 5), 3), "stages must be from 1 to 2, got 3"),
        (lambda module: module.decode(torch.zeros(2, 3, 5).long()), r"codes must be \[N, 1 to 2, T\]"),
        (lambda module: module.decode(torch.full((2, 2, 5), 8)), "got 8 for 8 rows"),
    ],
)
def test_residual_vq_refuses_bad_input(call, complaint):
    with pytest.raises((ValueError, RuntimeError), match=complaint):
        call(bt.nn.ResidualVQ(3, 8, 2))


def test_contracts():
    assert_expected_inline(
        contract("vq_encode") + "\n" + contract("fsq_quantize"),
        """\
brotensor::vq_encode(Tensor x, Tensor codebook) -> (Tensor, Tensor)
x must have at least one dimension, got shape []
x must be float32, float16, bfloat16 or float64, got int64
codebook must be [K, D], got shape [8]
codebook must have rows as long as x's, which is 8, got shape [13, 7]
codebook must have from 1 to 2^24 rows, got shape [0, 8]
codebook must have from 1 to 2^24 rows, got shape [16777217, 0]
brotensor::fsq_quantize(Tensor x, int[] levels, float eps=0.001) -> (Tensor, Tensor)
x must have at least one dimension, got shape []
x must end in a dimension for each of the 4 levels, got shape [4, 3]
levels must not be empty, got []
levels must be from 2 to 65536, got 1
levels must make fewer than 2^63 codes, got [65536, 65536, 65536, 65536]
eps must be at least 0 and below 1, got 1
eps must be at least 0 and below 1, got nan""",
    )
