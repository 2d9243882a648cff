"""States and pickles of packed models, as release 0.1.0 wrote them."""

import pickle

import pytest
import torch
import transformers

from tests.support.models import assert_near
from tests.support.processes import ROOT
from tests.support.quantised import STORED, logits, result_of

pytestmark = pytest.mark.filterwarnings("ignore:quantize_")


@pytest.fixture(scope="module")
def released():
    return torch.load(ROOT / "tests/released/0.1.0-packed.pt")


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", STORED)
def test_a_state_gives_what_it_gave(released, name, assign):
    (state, expected), model = released["states"][name], STORED[name]()
    model.load_state_dict({key: t.clone() for key, t in state.items()}, assign=assign)
    assert_near(result_of(model), expected)
    now = model.state_dict()
    assert all(torch.equal(now[key], t) for key, t in state.items())


def test_a_head_keeps_its_blocks_when_they_come_before_the_float_table(released):
    (state, expected), model = released["states"]["tied llama"], STORED["tied llama"]()
    for is_head in (True, False):
        model.load_state_dict({key: t for key, t in state.items() if ("lm_head" in key) == is_head}, strict=False)
    assert_near(logits(model), expected)


@pytest.mark.parametrize("name", ["tied llama", "gpt-2"])
def test_such_a_model_is_saved_as_it_is(released, name, tmp_path):
    (state, expected), model = released["states"][name], STORED[name]()
    model.load_state_dict(state)
    model.save_pretrained(tmp_path)
    assert_near(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


def test_a_pickle_gives_what_it_gave_and_is_a_model_like_a_new_one(released):
    model, expected = pickle.loads(released["pickle"]), released["states"]["own layers"][1]
    assert_near(result_of(model), expected)
    assert_near(result_of(pickle.loads(pickle.dumps(model.cpu()))), expected)
    model[0].weight.data *= 1
    model[1].base.weight.data *= 1
    assert (type(model[0]), type(model[1].base)) == (torch.nn.Embedding, torch.nn.Linear)
    assert_near(result_of(model), expected, 0.02)  # the head rounds its input to int8
