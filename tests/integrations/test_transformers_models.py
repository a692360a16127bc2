"""`quantize_experts`, `from_pretrained` and `save_pretrained`, on tiny models and a real one."""

import copy
import gc
import json

import numpy as np
import pytest
from arguments.test_checkpoints import load as load_case
from arguments.test_checkpoints import put
from layers import assert_close
from processes import run

import cublas_grouped as cg
from cublas_grouped.integrations import from_pretrained, quantize_experts

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")

from cublas_grouped.integrations._torch.tensor import QuantizedTensor  # noqa: E402
from integrations.test_transformers_quantized import (  # noqa: E402
    SMALL,
    TOKENS,
    assert_same_tensors,
    fp8_checkpoint,
    mxfp4_checkpoint,
)

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
SLOW = pytest.mark.slow
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WIDTHS = {"hidden_size": 256, "intermediate_size": 128, "num_local_experts": 3}
CONFIGS = {
    "qwen": lambda: transformers.Qwen3MoeConfig(
        **SMALL, hidden_size=256, moe_intermediate_size=128, num_experts=3
    ),
    "mixtral": lambda: transformers.MixtralConfig(**SMALL, **WIDTHS | {"intermediate_size": 192}),
    "gpt-oss": lambda: transformers.GptOssConfig(**SMALL, **WIDTHS),
    "granite": lambda: transformers.GraniteMoeConfig(**SMALL, **WIDTHS),
}


def tiny(name="qwen", dtype=torch.bfloat16):
    if name == "granite" and RELEASE < (5, 17):
        pytest.skip("its experts take no implementation yet")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name](), dtype=dtype).eval()


def packed_in(model):
    return {key: x for key, x in model.state_dict().items() if isinstance(x, QuantizedTensor)}


def assert_same_weights(got, expected, dtype=torch.float32):
    assert got.state_dict().keys() == expected.state_dict().keys()
    for key, x in expected.state_dict().items():
        assert got.state_dict()[key].to("cpu", dtype).equal(x.to("cpu", dtype)), key


# ---- Quantizing, saving, and opening again

SAVED = [("fp8_e4m3", None), ("fp8_e4m3", (-1, 1)), ("int8", (-1, -1))]
SAVED += [("int4", None), ("nvfp4", None), ("mxfp4", None)]


@pytest.mark.parametrize(("format", "block"), SAVED)
@pytest.mark.parametrize("name", ["qwen", *(pytest.param(x, marks=SLOW) for x in [*CONFIGS][1:])])
def test_a_quantized_model_opens_with_the_same_values(name, format, block, device, tmp_path):
    dense = tiny(name).to(device)
    model = copy.deepcopy(dense)
    assert quantize_experts(model, format, block=block) is model and len(packed_in(model)) == 4
    for key, x in packed_in(model).items():
        w = dense.get_parameter(key)
        own = cg.quantize(w if name == "gpt-oss" else w.mT, format, block=block)
        torch.testing.assert_close(x.weights().dequantize("float32"), own.dequantize("float32"))
    model.save_pretrained(tmp_path, max_shard_size="300kB")

    again = from_pretrained(tmp_path, device_map=device)
    assert packed_in(again).keys() == packed_in(model).keys()
    assert again.config._experts_implementation == "cublas_grouped"
    assert_same_weights(again, model)
    assert again(TOKENS.to(device)).logits.equal(model(TOKENS.to(device)).logits)


@pytest.mark.parametrize(("format", "block"), SAVED)
@pytest.mark.parametrize("name", ["qwen", "mixtral"])
def test_compressed_tensors_reads_the_same_values(name, format, block, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import QuantizationConfig
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.utils.match import match_name

    model = quantize_experts(tiny(name), format, block=block)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    if (name, format, block) == ("qwen", "fp8_e4m3", None):
        assert config["quant_method"] == "fp8"
        return
    module = "model.layers.1.mlp.experts.2.up_proj"
    module = module if name == "qwen" else "model.layers.1.block_sparse_moe.experts.2.w3"
    tensors = {
        key.removeprefix(f"{module}."): x
        for key, x in files.load_file(tmp_path / "model.safetensors").items()
        if key.startswith(module)
    }
    groups = QuantizationConfig.model_validate(config).config_groups.values()
    (scheme,) = (x for x in groups if any(match_name(module, target) for target in x.targets))
    theirs = BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)
    _, ours = model.model.layers[1].mlp.experts.gate_up_proj.dequantize()[2].chunk(2)
    assert theirs["weight"].bfloat16().equal(ours)


def stock(folder):
    """Opens a folder with none of our code. FP8 needs a GPU, unless it is dequantized."""
    options = {}
    if '"quant_method": "fp8"' in (folder / "config.json").read_text():
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.skipif(RELEASE < (5, 17), reason="it reads no quantized experts")
@pytest.mark.parametrize(
    ("name", "format", "block"),
    [("mixtral", "int4", None), *(("qwen", *each) for each in SAVED if "nvfp4" not in each)],
)
def test_stock_transformers_opens_the_same_values(name, format, block, tmp_path):
    """It leaves out the factor of any checkpoint's NVFP4 experts."""
    pytest.importorskip("compressed_tensors")
    model = quantize_experts(tiny(name), format, block=block)
    model.save_pretrained(tmp_path)
    assert_same_weights(stock(tmp_path), model, torch.bfloat16)


def test_stock_transformers_does_not_run_stacked_codes_that_it_cannot_read(tmp_path):
    pytest.importorskip("compressed_tensors")
    quantize_experts(tiny("granite"), "int4").save_pretrained(tmp_path)
    with pytest.raises((IndexError, RuntimeError)):
        stock(tmp_path)(TOKENS)


def test_stock_transformers_loads_stacked_fp8_where_it_keeps_fp8(tmp_path, monkeypatch):
    quantizer = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING["fp8"]
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)  # as on a GPU
    (model := quantize_experts(tiny("granite"), "fp8_e4m3")).save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="cublas_grouped"
    )
    assert_same_weights(again, model, torch.bfloat16)


def test_a_format_with_no_layout_writes_nothing(tmp_path):
    model = quantize_experts(tiny(), "fp6_e3m2")
    with pytest.raises(ValueError, match=r"fp6_e3m2 .* checkpoints have no layout"):
        model.save_pretrained(tmp_path / "refused")
    assert not list(tmp_path.iterdir())


def last_experts(model):
    return model.model.layers[-1].mlp.experts


@pytest.mark.parametrize(
    ("spoil", "options", "text"),
    [
        (lambda x: x.down_proj.data[2, 0].fill_(torch.inf), {}, "NaN or Inf in down_proj"),
        (lambda x: setattr(x, "norm", torch.nn.ReLU()), {}, "norm, which"),
        (lambda x: x.to("meta"), {}, "meta device"),
        (lambda x: x, {"format": "int3"}, "format is 'int3'"),
        (lambda x: x, {"block": (5, 1)}, "block is"),
    ],
)
def test_what_cannot_be_quantized_changes_nothing(spoil, options, text):
    spoil(last_experts(model := tiny()))
    with pytest.raises(ValueError, match=text):
        quantize_experts(model, **{"format": "int4"} | options)
    assert not packed_in(model) and model.config._experts_implementation != "cublas_grouped"


def test_a_model_needs_dense_experts():
    config = transformers.LlamaConfig(**SMALL, hidden_size=32, intermediate_size=8)
    with pytest.raises(ValueError, match="LlamaModel has no experts"):
        quantize_experts(transformers.LlamaModel(config), "int4")
    with pytest.raises(ValueError, match=r"int4 with blocks of .* already"):
        quantize_experts(quantize_experts(tiny(), "int4"), "mxfp4")


def test_experts_that_are_offloaded_to_the_host_stay_packed(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    expected = (model := quantize_experts(tiny(), "int4"))(TOKENS).logits
    model.save_pretrained(tmp_path)
    accelerate.cpu_offload(model, "cpu")
    assert last_experts(model).down_proj.is_meta and model(TOKENS).logits.equal(expected)
    with pytest.raises(ValueError, match="have to be in memory"):
        from_pretrained(tmp_path, device_map={"model": "disk", "lm_head": "cpu"})


def test_a_copy_of_a_model_saves_its_own_weights(tmp_path):
    other = copy.deepcopy(quantize_experts(tiny(), "nvfp4"))
    last_experts(other).down_proj.copy_(torch.randn(3, 256, 128))
    other.save_pretrained(tmp_path)
    assert_same_weights(from_pretrained(tmp_path, device_map="auto"), other)


def test_a_dense_checkpoint_gets_our_hook(tmp_path):
    (model := tiny()).save_pretrained(tmp_path)
    again = from_pretrained(tmp_path, dtype=torch.float32)
    assert again.config._experts_implementation == "cublas_grouped" and again.dtype == torch.float32
    assert_same_weights(again, model)


# ---- The makers' layouts

MAKERS = "gptq int4", "gptq_v2 int4", "awq", "modelopt nvfp4", "modelopt fp8", "modelopt int8"
MAKERS += "compressed-tensors int4 zeros", "compressed-tensors fp8 tensor"
MAKERS += "configured auto-round gptq", "configured modelopt mxfp4"


def widened(tensors, which):
    """Returns the tensors of a maker's matrix of 32 columns, repeated to 256."""
    wide = {}
    for name, x in tensors.items():
        x, axis = np.asarray(x[which]), int(name in ("qweight", "qzeros", "scales"))
        if name == "weight_shape":
            x = x * [8, 1]
        elif x.size > 1 and name != "g_idx":
            x = np.concatenate([x] * 8, axis)
        wide[name] = put(x.reshape(-1), "torch", False).reshape(x.shape).clone()
    return wide


def of_maker(case, folder):
    """Writes a checkpoint whose experts and q_proj are the maker's, and returns its dense twin."""
    tensors, values, quantization = load_case(case)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 11}
    config = transformers.MixtralConfig(**SMALL | {"head_dim": 64, "num_hidden_layers": 1}, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained(folder / "dense")
    dense, stored = files.load_file(folder / "dense/model.safetensors"), {}
    for i, key in enumerate(sorted(dense)):
        if ".experts." in key or "q_proj" in key:
            dense[key] = torch.from_numpy(np.tile(values[i % 2].astype("float32").T, (8, 1)).copy())
            stored |= {key[: -len("weight")] + k: x for k, x in widened(tensors, i % 2).items()}
        else:
            stored[key] = dense[key]
    config.quantization_config, config.dtype = quantization, torch.float32
    config.save_pretrained(folder / "original")
    files.save_file(stored, folder / "original/model.safetensors")
    files.save_file(dense, folder / "dense/model.safetensors", {"format": "pt"})
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "dense")


def experts_in_file(folder):
    return {
        k: x.reshape(-1)
        for k, x in files.load_file(folder / "model.safetensors").items()
        if ".experts." in k
    }


@pytest.mark.parametrize("case", MAKERS)
@pytest.mark.slow
def test_a_makers_checkpoint_opens_and_is_saved_in_its_layout(case, device, tmp_path):
    dense, model = (
        of_maker(case, tmp_path),
        from_pretrained(tmp_path / "original", device_map=device),
    )
    assert len(packed_in(model)) == 2 and model.name_or_path == str(tmp_path / "original")
    for key, x in dense.state_dict().items():  # which its maker may have rounded to 16 bits
        torch.testing.assert_close(model.state_dict()[key].cpu() + 0, x, rtol=2**-10, atol=1e-7)
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(*(experts_in_file(tmp_path / name) for name in ("again", "original")))
    assert "q_proj" in (tmp_path / "again/config.json").read_text()  # which is dense now
    assert_same_weights(from_pretrained(tmp_path / "again"), model)


@pytest.mark.parametrize("make", [fp8_checkpoint, mxfp4_checkpoint])
def test_the_layouts_of_transformers_need_neither_a_gpu_nor_triton(make, tmp_path):
    model = from_pretrained(folder := make(tmp_path / "original"))
    assert len(packed_in(model)) == 4
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(
        *(files.load_file(x / "model.safetensors") for x in (tmp_path / "again", folder))
    )


def test_experts_that_are_replaced_are_saved_in_a_layout_that_holds_them(tmp_path):
    dense = quantize_experts(of_maker("awq", tmp_path), "mxfp4")
    model = from_pretrained(tmp_path / "original")
    model.load_state_dict(dense.state_dict(), assign=True)
    model.save_pretrained(tmp_path / "again")
    assert_same_weights(from_pretrained(tmp_path / "again"), dense)


def test_a_config_in_a_file_of_its_own_and_the_generation_config(tmp_path):
    of_maker("modelopt nvfp4", tmp_path)
    expected = from_pretrained(folder := tmp_path / "original")
    edit_config(folder, lambda x: x.pop("quantization_config"))
    with pytest.raises(ValueError, match=r"config\.json has no quantization_config, but model"):
        from_pretrained(folder)
    config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(config))
    transformers.GenerationConfig(max_new_tokens=7).save_pretrained(folder)
    model = from_pretrained(folder, attn_implementation="eager", use_cache=False)
    assert_same_weights(model, expected)
    assert model.generation_config.max_new_tokens == 7
    assert model.config._attn_implementation == "eager" and not model.config.use_cache


# ---- Damaged folders


def edit_config(folder, change):
    change(config := json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))


def shard_of(folder, key):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][key]


def edit_tensor(folder, key, change):
    tensors = files.load_file(path := shard_of(folder, key))
    changed = {k: change(x.clone()) if k == key else x.clone() for k, x in tensors.items()}
    files.save_file({k: x for k, x in changed.items() if x is not None}, path)


def scheme(config):
    return config["quantization_config"]["config_groups"]["group_0"]["weights"]


INDEX, SCALE = "model.safetensors.index.json", "model.layers.1.mlp.experts.2.up_proj.weight_scale"
SHARD = r"model-\d+-of-\d+\.safetensors"
DAMAGES = {
    rf"{SHARD} is missing": lambda x: shard_of(x, SCALE).unlink(),
    rf"{SHARD} is damaged": lambda x: (p := shard_of(x, SCALE)).write_bytes(p.read_bytes()[:-9]),
    rf"{INDEX} is damaged": lambda x: (x / INDEX).write_text("{"),
    rf"{SHARD} has no {SCALE}": lambda x: edit_tensor(x, SCALE, lambda _: None),
    rf"experts.2.up_proj.weight in .*{SHARD} .*NaN": lambda x: edit_tensor(
        x, SCALE, lambda y: y / 0
    ),
    rf"{SHARD} .*config.json .*config's block is 64": lambda x: edit_config(
        x, lambda y: scheme(y).update(group_size=64)
    ),
    r"config.json cannot be read.*twist": lambda x: edit_config(
        x, lambda y: scheme(y).update(twist=1)
    ),
    rf"{SHARD} makes weights of shape .*config.json needs \[3, 256, 64\]": lambda x: edit_config(
        x, lambda y: y.update(moe_intermediate_size=64)
    ),
    rf"{SHARD} makes weights of shape \[50, 256\]": lambda x: edit_config(
        x, lambda y: y.update(vocab_size=51)
    ),
}


@pytest.mark.parametrize("text", DAMAGES)
def test_an_error_names_the_file_and_the_cause(text, tmp_path):
    quantize_experts(tiny(), "int4").save_pretrained(tmp_path, max_shard_size="200kB")
    DAMAGES[text](tmp_path)
    with pytest.raises((OSError, ValueError), match=text):
        from_pretrained(tmp_path)


# ---- A published model


@pytest.mark.exhaustive
@pytest.mark.skipif(RELEASE < (5, 17), reason="its experts take no implementation yet")
def test_granite_gives_the_logits_of_stock_transformers():
    try:
        folder = pytest.importorskip("huggingface_hub").snapshot_download(GRANITE)
    except OSError as error:
        pytest.skip(f"{GRANITE} cannot be downloaded: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer("The capital of France is", return_tensors="pt").input_ids
    model = from_pretrained(GRANITE, dtype=torch.float32)
    with torch.no_grad():
        ours = model(tokens).logits
        model.set_experts_implementation("eager")
        assert_close(ours, model(tokens).logits, 1e-4)
    assert tokenizer.decode(ours[0, -1].argmax()).strip().startswith("Par")


@SLOW
def test_the_example_of_fine_tuning_learns_and_reloads(tmp_path):
    pytest.importorskip("peft")
    tokenizers = pytest.importorskip("tokenizers")
    tiny("granite").save_pretrained(tmp_path)
    words = {word: i for i, word in enumerate(["?", "product", "rows", "matrix", "padding"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(tmp_path)
    output = run("examples/finetune_experts.py", str(tmp_path))
    first, *_, trained, reloaded = (float(line.split()[-1]) for line in output.splitlines())
    assert reloaded == trained < 0.9 * first


def test_loading_leaves_no_codes_to_the_garbage_collector(tmp_path):
    """They would take as much memory again as the packed experts, until it happened to run."""
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.Qwen3MoeConfig(**sizes, vocab_size=16, num_hidden_layers=1, num_experts=8)
    model = transformers.AutoModelForCausalLM.from_config(config)
    quantize_experts(model, "fp8_e4m3").save_pretrained(tmp_path)

    def count_codes():
        return sum(
            type(x) is torch.Tensor and x.dtype == torch.float8_e4m3fn and not x.is_meta
            for x in gc.get_objects()
        )

    gc.collect()
    gc.disable()
    try:
        before = count_codes()
        from_pretrained(tmp_path)
        assert count_codes() == before
    finally:
        gc.enable()
