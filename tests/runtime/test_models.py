import json
import shutil

import pytest
import torch

from experiments.benchmarks.precision import distances
from experiments.toy_models import END, first_layer, save, save_tokenizer, toy_model
from runtime import Engine, EngineConfig, SamplingParams, UserError
from tests.helpers import GREEDY, counted, mixed_params, outputs, prompts

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORTER = {"original_max_position_embeddings": 32, "rope_theta": 1e4}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "smollm2": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", **LLAMA3, **SHORTER}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 128}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 32.0, **SHORTER}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "odd sizes": ("llama", {"head_dim": 8, "vocab_size": 263, "intermediate_size": 50}),
    "odd widths": ("llama", {"hidden_size": 60, "vocab_size": 263, "intermediate_size": 50}),
}


def load(target, **changes):
    return Engine(EngineConfig(target=target, dtype="float32", memory="16MiB", **changes))


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(name, kernels, tmp_path):
    family, changes = FAMILIES[name]
    model = toy_model(family, **changes)
    engine = load(save(model, tmp_path, max_shard_size="100KB"), kernels=kernels, prefill_chunk=32)
    assert (tmp_path / "model.safetensors.index.json").exists()
    params = GREEDY.replace(max_tokens=6, ignore_eos=True, logprobs=20, logprobs_mode="raw_logits")
    inputs = prompts(3)
    for prompt, answer in zip(inputs, engine.generate(inputs, params), strict=True):
        with torch.no_grad():
            wanted = model(torch.tensor([prompt + answer.tokens])).logits[0, len(prompt) - 1 : -1]
        assert answer.tokens == wanted.argmax(-1).tolist()
        got = torch.tensor([[score for _, score in report.top] for report in answer.reports])
        torch.testing.assert_close(got, wanted.topk(20).values, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "odd widths"])
def test_bf16_logits_are_no_further_from_fp32_than_transformers_are(name, tmp_path):
    family, changes = FAMILIES[name]
    folder = save(toy_model(family, **changes).bfloat16(), tmp_path)
    found = distances(Engine(EngineConfig(target=folder, device="cpu", memory="16MiB")), prompts(4))
    assert 0 < found["ours"]["mean error"] < found["transformers"]["mean error"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_bit_changes_when_a_pass_is_large_enough_to_use_threads(dtype, tmp_path):
    folder = save(toy_model(hidden_size=1024, intermediate_size=1024, head_dim=128), tmp_path)
    config = EngineConfig(target=folder, dtype=dtype, device="cpu", memory="64MiB")
    params = GREEDY.replace(max_tokens=3, logprobs=20, logprobs_mode="raw_logits")
    whole, in_pieces = (
        [a.reports for a in Engine(config.replace(prefill_chunk=n)).generate(prompts(3), params)]
        for n in (512, 3)
    )
    assert whole == in_pieces


def test_a_sliding_window_caps_the_context(tmp_path):
    engine = load(save(toy_model("mistral", sliding_window=40), tmp_path))
    with pytest.raises(UserError, match="limit of 40"):
        engine.generate([[1] * 30], GREEDY)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_the_unsupported_is_refused_by_name_without_weights(change, named, toys, tmp_path):
    shutil.copytree(toys.target, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    config = tmp_path / "m" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=named):
        load(str(config.parent))


def test_damaged_weights_are_named(toys, tmp_path):
    folder = shutil.copytree(toys.target, tmp_path / "m")
    (folder / "model.safetensors").write_bytes(b"half a file")
    with pytest.raises(UserError, match="damaged"):
        load(str(folder))


def test_chat_template_and_every_end_token(toys, tmp_path):
    folder = shutil.copytree(toys.target, tmp_path / "m")
    chat = [{"role": "user", "content": "hi"}]
    (plain,) = load(toys.target).generate([chat], GREEDY)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [plain.tokens[0]]}))
    engine = load(str(folder))
    assert engine.tokenizer.end_tokens == {END, plain.tokens[0]}
    assert engine.tokenizer.decode(engine.encode(chat), special=True) == (
        "<|start|>user\nhi<|end|><|start|>assistant\n"
    )
    (answer,) = engine.generate([chat], GREEDY)
    assert (answer.tokens, answer.finish_reason) == (plain.tokens[:1], "stop")


@pytest.mark.parametrize("verification", ["coupled", "block"])
@pytest.mark.parametrize("vocabulary", [260, 320])
def test_a_draft_may_pad_its_vocabulary_differently(
    vocabulary, verification, engine_with, tmp_path
):
    draft = first_layer(toy_model())
    draft.resize_token_embeddings(vocabulary, mean_resizing=False)
    inputs = [*prompts(6), [270, 271]]
    params = mixed_params(7) if verification == "coupled" else GREEDY
    wanted = outputs(engine_with(), inputs, params)
    engine = engine_with(draft=save(draft, tmp_path), verification=verification)
    got, counters = counted(engine, inputs, params)
    assert got == wanted
    assert counters.accepted_tokens > 0
    assert all(c.finish_reason != "error" for c in engine.generate(inputs, mixed_params(7)))


def test_past_the_drafts_context_decoding_goes_on_without_it(engine_with, tmp_path):
    draft = save(first_layer(toy_model(max_position_embeddings=32)), tmp_path)
    params = SamplingParams(seed=1, max_tokens=60, ignore_eos=True)
    wanted = outputs(engine_with(), [[5] * 10, [6] * 50], params)
    short, long = engine_with(draft=draft).generate([[5] * 10, [6] * 50], params)
    assert [short.tokens, long.tokens] == wanted
    assert 0 < short.accepted_tokens < 23
    assert long.draft_tokens == 0


def test_a_draft_with_another_tokenizer_is_refused(toys, tmp_path):
    folder = shutil.copytree(toys.draft, tmp_path / "m")
    save_tokenizer(folder, reverse=True)
    with pytest.raises(UserError, match="tokenizers differ"):
        load(toys.target, draft=str(folder))


@pytest.mark.skipif(torch.cuda.is_available(), reason="cuBLAS is not batch-invariant")
def test_in_bf16_an_int8_draft_changes_no_bit_of_the_answer(toys):
    config = EngineConfig(target=toys.target, dtype="bfloat16", memory="16MiB")
    engine, inputs, params = Engine(config), prompts(9), mixed_params(9, logprobs=3)
    alone = [engine.generate([p], s)[0].reports for p, s in zip(inputs, params, strict=True)]
    engine.reconfigure(config.replace(draft=toys.draft, k=5, prefill_chunk=23, verify_chunk=7))
    together = engine.generate(inputs, params)
    assert [answer.reports for answer in together] == alone
    assert sum(answer.accepted_tokens for answer in together) > 20
    engine.reconfigure(config.replace(draft=toys.draft, k=12, tree_depth=3))
    long = [prompt * 3 for prompt in inputs], mixed_params(9, max_tokens=80, ignore_eos=True)
    histories = [p + a.tokens for p, a in zip(long[0], engine.generate(*long), strict=True)]
    over_the_trees_kv = engine.generate(histories, params)
    assert min(answer.cached_tokens for answer in over_the_trees_kv) >= 80
    afresh = Engine(config).generate(histories, params)
    assert [answer.reports for answer in over_the_trees_kv] == [answer.reports for answer in afresh]
    unquantized = Engine(engine.config.replace(draft_quantization="none"))
    sizes = [e.scheduler.capacity.draft_weight_bytes for e in (engine, unquantized)]
    assert sizes[0] < 0.8 * sizes[1]  # a byte for each weight, against 12 or 16 bits
