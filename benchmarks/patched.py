"""Whole models of transformers and diffusers, patched beside unpatched."""

import copy
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import brotensor_torch as bt

from .memory import peak_bytes
from .timing import OURS, Result, seconds_per_call, summarise

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GGUF_TYPES = {"embed_tokens": "Q8_0", "down_proj": "Q6_K", "v_proj": "Q8_0"}  # and Q5_0 for the rest

# Published sizes. The weights are random, and there are only a few layers.
_QWEN = {"vocab_size": 151936, "tie_word_embeddings": True, "num_hidden_layers": 4}
_DENSE = {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True, "num_hidden_layers": 4}
RANDOM = {
    "Qwen2.5-0.5B": ("qwen2", _QWEN | {"hidden_size": 896, "intermediate_size": 4864}, (14, 2, 64)),
    "Qwen3-0.6B": ("qwen3", _QWEN | {"hidden_size": 1024, "intermediate_size": 3072}, (16, 8, 128)),
    "Gemma-2-2B": ("gemma2", {"num_hidden_layers": 2}, (8, 4, 256)),
    "Llama-3.2-1B": ("llama", _DENSE | {"vocab_size": 128256}, (32, 8, 64)),
    "Mistral, as Llama-3.2-1B": ("mistral", _DENSE | {"vocab_size": 128256}, (32, 8, 64)),
    "Phi-3, as Llama-3.2-1B": ("phi3", _DENSE | {"vocab_size": 128256}, (32, 8, 64)),
    "Gemma 3, as Llama-3.2-1B": ("gemma3_text", _DENSE | {"vocab_size": 128256}, (32, 8, 64)),
    "Qwen3.5-2B": (
        "qwen3_5_text",
        _QWEN | {"vocab_size": 248320, "hidden_size": 2048, "intermediate_size": 6144, "linear_num_value_heads": 16},
        (8, 2, 256),
    ),
}


class Job(NamedTuple):
    model: Any
    run: Callable[[Any], Tensor]  # gives something that the two must agree on


def quiet_transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _random_config(name: str) -> Any:
    kind, sizes, heads = RANDOM[name]
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    return quiet_transformers().AutoConfig.for_model(kind, **sizes, **dict(zip(names, heads, strict=True)))


def _language_model(name: str, dtype: torch.dtype) -> Any:
    auto = quiet_transformers().AutoModelForCausalLM
    if name in RANDOM:
        return auto.from_config(_random_config(name), dtype=dtype).eval()
    return auto.from_pretrained(SMOLLM2, dtype=dtype)


def prose_tokens(count: int, device: torch.device) -> Tensor:
    text = (Path(__file__).parent.parent / "tests/prose.txt").read_text(encoding="utf-8") * 4
    return (
        quiet_transformers()
        .AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt")
        .input_ids[:, :count]
        .to(device)
    )


def _generating(count: int, **inputs: Any) -> Callable[[Any], Tensor]:
    """Half precision may change a close choice and all that follows, so the first step's logits are compared."""
    options = {"min_new_tokens": count, "max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    return lambda model: model.generate(**inputs, **options, do_sample=False)["logits"][0]


def generate(name: str, dtype: torch.dtype, device: torch.device) -> Job:
    return Job(
        _language_model(name, dtype), _generating(32 if name in RANDOM else 64, input_ids=prose_tokens(32, device))
    )


def generate_batch(name: str, dtype: torch.dtype, device: torch.device) -> Job:
    """Greedy tokens may part at a close choice, so the first ones are compared."""
    tokens, lengths = prose_tokens(1024, device)[0].tolist(), [8 + i * 7 % 16 * 16 for i in range(16)]
    prompts = [tokens[40 * i :][:length] for i, length in enumerate(lengths)]
    generation = quiet_transformers().GenerationConfig(max_new_tokens=64, do_sample=False, eos_token_id=-1)
    batching = quiet_transformers().ContinuousBatchingConfig(num_blocks=64)

    def run(model: Any) -> Tensor:
        results = model.generate_batch(prompts, generation, batching, progress_bar=False)
        return torch.tensor([result.generated_tokens[:4] for result in results.values()])

    return Job(_language_model(name, dtype), run)


def prefill(name: str, dtype: torch.dtype, device: torch.device) -> Job:
    ids = prose_tokens(512, device)
    return Job(_language_model(name, dtype), torch.no_grad()(lambda model: model(ids, logits_to_keep=1).logits))


def stepping(loss: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    def step(model: Any) -> Tensor:
        model.zero_grad()
        loss(model).backward()
        return next(p.grad for p in model.parameters() if p.dim() == 2)

    return step


def train(name: str, dtype: torch.dtype, device: torch.device) -> Job:
    ids = prose_tokens(256, device)
    return Job(_language_model(name, dtype).train(), stepping(lambda model: model(ids, labels=ids).loss))


def delta_layer(name: str, dtype: torch.dtype, device: torch.device) -> Job:
    config = _random_config(name)
    layer = quiet_transformers().models.qwen3_5.modeling_qwen3_5.Qwen3_5GatedDeltaNet(config, 0).to(dtype)
    x = torch.randn(1, 1024, config.hidden_size, dtype=dtype, device=device, requires_grad=True)
    return Job(layer, stepping(lambda model: model(x).square().sum()))


def transcribe(name: str, dtype: torch.dtype, device: torch.device) -> Job:
    model = quiet_transformers().AutoModelForSpeechSeq2Seq.from_pretrained(f"openai/{name}", dtype=dtype)
    features = torch.randn(1, 80, 3000, dtype=dtype, device=device)
    return Job(model, _generating(32, input_features=features, language="en", force_unique_generate_call=True))


def translate(name: str, dtype: torch.dtype, device: torch.device) -> Job:
    model = quiet_transformers().AutoModelForSeq2SeqLM.from_pretrained(f"google-t5/{name}", dtype=dtype)
    return Job(model, _generating(32, input_ids=prose_tokens(128, device) % 32000))


def encode_image(name: str, dtype: torch.dtype, device: torch.device) -> Job:
    model = quiet_transformers().SamModel.from_pretrained(f"facebook/{name}", dtype=dtype).vision_encoder
    pixels = torch.randn(1, 3, 1024, 1024, dtype=dtype, device=device)
    return Job(model, torch.no_grad()(lambda model: model(pixels)[0]))


def classify(name: str, dtype: torch.dtype, device: torch.device) -> Job:
    model = quiet_transformers().AutoModel.from_pretrained(name, dtype=dtype)
    pixels = torch.randn(2, 3, 224, 224, dtype=dtype, device=device)
    return Job(model, torch.no_grad()(lambda model: model(pixels)[0]))


def encode_text(name: str, dtype: torch.dtype, device: torch.device) -> Job:
    """The weights are random."""
    config = quiet_transformers().AutoConfig.for_model(name.partition("-")[0].lower())
    ids = prose_tokens(256, device).view(2, 128) % 30000
    return Job(
        quiet_transformers().AutoModel.from_config(config, dtype=dtype).eval(),
        torch.no_grad()(lambda model: model(ids)[0]),
    )


def diffusion_block(name: str, dtype: torch.dtype, device: torch.device) -> Job:
    """A model of one block, with random weights, on 1,024 patches and 256 tokens of text."""
    import diffusers

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    inputs: dict[str, Any] = {"timestep": torch.ones(1, device=device) / 2}
    if name == "FLUX.1":
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=0)
        inputs |= {"hidden_states": draw(1, 1024, 64), "pooled_projections": draw(1, 768)}
        inputs |= {"encoder_hidden_states": draw(1, 256, 4096), "img_ids": draw(1024, 3), "txt_ids": draw(256, 3)}
    elif name == "Stable Diffusion 3":
        model = diffusers.SD3Transformer2DModel(num_layers=1)
        inputs |= {"hidden_states": draw(1, 16, 64, 64), "pooled_projections": draw(1, 2048)}
        inputs["encoder_hidden_states"] = draw(1, 256, 4096)
    elif name == "Qwen-Image":
        model = diffusers.QwenImageTransformer2DModel(num_layers=1)
        inputs |= {"hidden_states": draw(1, 1024, 64), "encoder_hidden_states": draw(1, 256, 3584)}
        inputs["img_shapes"] = [(1, 32, 32)]
    else:
        model = diffusers.WanTransformer3DModel(num_layers=1, num_attention_heads=12, ffn_dim=8960)
        inputs |= {"hidden_states": draw(1, 16, 4, 32, 32), "encoder_hidden_states": draw(1, 256, 4096)}
    return Job(model.eval().type(dtype), torch.no_grad()(lambda model: model(**inputs).sample))


def denoise(name: str, dtype: torch.dtype, device: torch.device) -> Job:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(cross_attention_dim=768).eval().type(dtype)
    x, text = (torch.randn(shape, dtype=dtype, device=device) for shape in ((1, 4, 32, 32), (1, 77, 768)))
    return Job(model, torch.no_grad()(lambda model: model(x, 500, text).sample))


def in_turns(calls: dict[str, Callable[[], Tensor]], share: float, device: torch.device, rounds: int) -> Any:
    ours, *others = (call().double() for call in calls.values())
    for name, theirs in zip([*calls][1:], others, strict=True):
        if not (error := (ours - theirs).norm() / theirs.norm()) <= share:
            raise AssertionError(f"{name} disagrees with ours by {error:.2g}")
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(max(rounds // 3, 2)):
        for name in [*calls][:: -1 if turn % 2 else 1]:
            times[name].append(seconds_per_call(calls[name], 1, device))
    return times


def compare(
    make: Callable[..., Job], case: str, name: str, dtype: torch.dtype, device: torch.device, rounds: int
) -> Result:
    torch.manual_seed(0)
    theirs, run = make(name, dtype, device)
    # The two share their weights, so that they fit, and lie alike in memory.
    ours = copy.deepcopy(theirs.to(device), {id(p): p for p in theirs.parameters()})
    bt.patch(ours)
    calls = {OURS: lambda: run(ours), "unpatched": lambda: run(theirs)}
    times = in_turns(calls, 1e-3 if dtype == torch.float32 else 0.1, device, rounds)
    if make is encode_image and device.type == "cpu":
        case += "; peak of {:.0f} MB for {:.0f}".format(
            *(peak_bytes(call, warm=False) / 1e6 for call in calls.values())
        )
    return summarise("patch", case, name, dtype, times, 0)


def _weight_bytes(model: Any) -> int:
    return sum({t.data_ptr(): t.nbytes for t in model.state_dict().values()}.values())


def _from_gguf(int8_activations: bool, device: torch.device, rounds: int) -> Result:
    from tests.support.gguf_files import write_model

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write_model(
            path, _language_model(SMOLLM2, torch.float32), lambda name: GGUF_TYPES.get(name.split(".")[-2], "Q5_0")
        )
        ours = bt.load_gguf(path, device=device, int8_activations=int8_activations)
        theirs = quiet_transformers().AutoModelForCausalLM.from_pretrained(folder, gguf_file=path.name).to(device)
        run = _generating(64, input_ids=prose_tokens(32, device))
        calls = {OURS: lambda: run(ours), "transformers": lambda: run(theirs)}
        times = in_turns(calls, 0.1 if int8_activations else 1e-3, device, rounds)
    case = "generate 64 after 32" + ", int8 activations" * int8_activations
    case += f"; weights of {_weight_bytes(ours) / 1e6:.0f} MB for {_weight_bytes(theirs) / 1e6:.0f}"
    return summarise("load_gguf", case, "SmolLM2-135M", theirs.dtype, times, 0)


_F32, _BF16 = torch.float32, torch.bfloat16
_JOBS = [
    (generate, "generate 64 after 32", "SmolLM2-135M", (_BF16, _F32)),
    (generate_batch, "generate_batch, 64 after 16 prompts of 8 to 248", "SmolLM2-135M", (_F32,)),
    (prefill, "prefill 512 tokens", "SmolLM2-135M", (_BF16, _F32)),
    (train, "training step, 256 tokens", "SmolLM2-135M", (_F32,)),
    *(
        (
            generate,
            f"{sizes['num_hidden_layers']} layers, generate 32 after 32",
            name,
            (_F32 if "Llama" in name else _BF16,),
        )
        for name, (_, sizes, _) in RANDOM.items()
    ),
    *((prefill, "4 layers, prefill 512 tokens", name, (_F32,)) for name in RANDOM if "Llama" in name),
    (delta_layer, "a delta layer's training step, 1024 tokens", "Qwen3.5-2B", (_F32,)),
    (transcribe, "generate 32 from 30 s", "whisper-tiny", (_F32,)),
    (translate, "generate 32 from 128", "t5-small", (_F32,)),
    (encode_image, "the image encoder", "sam-vit-base", (_F32,)),
    *((classify, "2 images", name, (_F32,)) for name in ("google/vit-base-patch16-224", "facebook/dinov2-small")),
    *((encode_text, "2 texts of 128 tokens", name, (_F32,)) for name in ("BERT-base", "ModernBERT-base")),
    *(
        (diffusion_block, "one block, 1,024 patches and 256 tokens", name, (_F32,))
        for name in ("FLUX.1", "Stable Diffusion 3", "Qwen-Image", "Wan2.1-1.3B")
    ),
    (denoise, "a U-Net step on 32×32", "Stable Diffusion 1.5", (_F32,)),
]
CASES: dict[str, Callable[[torch.device, int], Result]] = {
    f"patch {name} {case} {str(dtype).removeprefix('torch.')}": functools.partial(compare, make, case, name, dtype)
    for make, case, name, dtypes in _JOBS
    for dtype in dtypes
}
CASES["patch load_gguf SmolLM2-135M exact"] = functools.partial(_from_gguf, False)
CASES["patch load_gguf SmolLM2-135M int8 activations"] = functools.partial(_from_gguf, True)
