import pytest
import torch
import transformers
from safetensors.torch import load_file

import headrace
from models import FLAN_T5, GPT2, snapshot
from tensors import assert_same

TOKENS = torch.tensor([[464, 2068, 7586, 21831, 1]])


@pytest.mark.parametrize("model", [GPT2, FLAN_T5])
def test_load_equals_safetensors(model, serve):
    directory = snapshot(model)
    want, address = load_file(directory / "model.safetensors"), serve(directory)
    assert_same(headrace.load(directory / "model.safetensors"), want)
    assert_same(headrace.load(address), want)
    with headrace.Engine(transport="tcp") as engine:
        assert_same(dict(headrace.iterate(address, engine=engine)), want)


def blank(kind, model):
    """Return a model with its weights, and one like it without."""
    reference, empty = (kind.from_pretrained(snapshot(model)) for _ in range(2))
    for parameter in empty.parameters():
        parameter.data = torch.zeros_like(parameter)
    return reference, empty


@torch.no_grad()
def test_gpt2_gives_the_same_logits():
    reference, filled = blank(transformers.GPT2LMHeadModel, GPT2)
    # The file is of the model without its head, which is tied, and has masks that are no longer state.
    loaded = headrace.load_into(filled.transformer, snapshot(GPT2), strict=False)
    assert loaded.missing == []
    assert all(name.endswith(".attn.bias") for name in loaded.unexpected)
    torch.testing.assert_close(filled(TOKENS).logits, reference(TOKENS).logits)


@torch.no_grad()
@pytest.mark.parametrize("origin", ["server", "publisher"])
def test_flan_t5_gives_the_same_logits(origin, serve):
    reference, filled = blank(transformers.T5ForConditionalGeneration, FLAN_T5)
    with headrace.publish(reference, listen="127.0.0.1:0") as publication:
        headrace.load_into(filled, publication.address if origin == "publisher" else serve(snapshot(FLAN_T5)))
    logits = [model(TOKENS, decoder_input_ids=TOKENS).logits for model in (filled, reference)]
    torch.testing.assert_close(*logits)
