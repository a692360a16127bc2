"""Tiny FP8 and MXFP4 checkpoints, which transformers loads for us and also dequantizes itself."""

import copy
import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import processes
import pytest
from layers import assert_close

from cublas_grouped import integrations

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
accelerate, files = pytest.importorskip("accelerate"), pytest.importorskip("safetensors.torch")

from cublas_grouped.integrations import _transformers  # noqa: E402
from cublas_grouped.integrations._torch.tensor import QuantizedTensor  # noqa: E402
from cublas_grouped.integrations._transformers import packed  # noqa: E402

SMALL = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
SMALL |= {"num_key_value_heads": 2, "num_experts_per_tok": 2}
TOKENS = torch.arange(18).view(2, 9)


def saved(folder, config, quantization, quantize):
    """`quantize` gives the tensors that stand in the file for one of the experts'."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    tensors = {}
    for name, x in files.load_file(folder / "model.safetensors").items():
        tensors |= quantize(name, x) if ".experts." in name and "bias" not in name else {name: x}
    files.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(settings | {"quantization_config": quantization})
    )
    return folder


def fp8_checkpoint(folder, experts=5):
    def quantize(name, x):
        scales = (1 + torch.rand(x.shape[0] // 128, x.shape[1] // 128)) / 20
        return {name: (10 * x).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales / 4}

    config = transformers.Qwen3MoeConfig(
        **SMALL, hidden_size=256, moe_intermediate_size=256, num_experts=experts
    )
    dense = ["lm_head", *(f"model.layers.{i}.self_attn" for i in range(2))]  # which need a hub
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return saved(folder, config, quantization | {"modules_to_not_convert": dense}, quantize)


def mxfp4_checkpoint(folder, experts=5):
    def quantize(name, x):
        shape = len(x), x.shape[2], x.shape[1] // 32
        return {
            f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
            f"{name}_scales": torch.randint(121, 125, shape, dtype=torch.uint8),
        }

    config = transformers.GptOssConfig(
        **SMALL, hidden_size=64, intermediate_size=96, num_local_experts=experts
    )
    return saved(folder, config, {"quant_method": "mxfp4"}, quantize)


@pytest.fixture(autouse=True)
def quantizers(monkeypatch):
    """Without a GPU, transformers would dequantize FP8 as it loads."""
    table = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING
    monkeypatch.setattr(table["fp8"], "validate_environment", lambda *_, **__: None)
    monkeypatch.setitem(table, "mxfp4", table["mxfp4"])
    integrations.register_transformers(mxfp4=True)
    return table


@pytest.fixture(params=[fp8_checkpoint, mxfp4_checkpoint], ids=["fp8", "mxfp4"])
def checkpoint(request, tmp_path):
    return request.param(tmp_path / "original")


def load(folder, implementation="cublas_grouped", **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation=implementation, **{"dtype": torch.float32} | options
    )


def dequantized(folder, implementation="eager"):
    stored = json.loads((folder / "config.json").read_text())["quantization_config"]
    kind = transformers.Mxfp4Config
    if stored["quant_method"] == "fp8":
        kind = transformers.FineGrainedFP8Config
    return load(folder, implementation, quantization_config=kind(dequantize=True)).float()


def bytes_of_experts(model):
    experts = model.model.layers[0].mlp.experts
    return sum(getattr(x, "packed", x).nbytes for x in (*experts.parameters(), *experts.buffers()))


def assert_same_tensors(got, expected):
    assert got.keys() == expected.keys()
    for name, x in expected.items():
        assert (got[name].dtype, got[name].shape) == (x.dtype, x.shape), name
        assert got[name].cpu().view(torch.uint8).equal(x.view(torch.uint8)), name


def logits_and_gradient(model, device="cpu"):
    inputs = model.get_input_embeddings()(TOKENS.to(device)).detach().requires_grad_()
    logits = model(inputs_embeds=inputs).logits
    return logits, torch.autograd.grad(logits.cos().sum(), inputs)


def test_packed_experts_give_the_logits_and_gradients(checkpoint, device, products):
    model, stock = load(checkpoint).to(device), dequantized(checkpoint).to(device)
    with torch.inference_mode():  # whose tensors could not be saved for a gradient
        model(TOKENS.to(device))
    assert products.count("moe") == (2 if device == "cpu" else 1)  # a GPU repeats the first layer
    assert bytes_of_experts(model) < 0.3 * bytes_of_experts(stock)
    assert_close(logits_and_gradient(model, device), logits_and_gradient(stock, device), 1e-3)


def test_packed_experts_generate_and_move(checkpoint, device):
    model = load(checkpoint)
    expected = model.generate(TOKENS, max_new_tokens=3, do_sample=False)
    moved = copy.deepcopy(model).to(device)
    assert (
        moved.generate(TOKENS.to(device), max_new_tokens=3, do_sample=False).cpu().equal(expected)
    )


def test_a_model_that_has_run_saves_its_checkpoint(checkpoint, device, tmp_path):
    (model := load(checkpoint).to(device))(TOKENS.to(device))
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(
        *(files.load_file(x / "model.safetensors") for x in (tmp_path / "again", checkpoint))
    )


def on_each_rank(original, again, store, how):
    """Runs and saves a model whose experts are sharded by transformers, by us, or by FSDP2."""
    from torch.distributed.fsdp import fully_shard

    transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING["fp8"].validate_environment = mock.Mock()
    integrations.register_transformers(mxfp4=True)
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    if how == "fsdp":
        for layer in (model := load(original)).model.layers:
            fully_shard(layer.mlp.experts)
    else:
        only_experts = transformers.DistributedConfig(tp_size=2, tp_plan={}, ep_size=2)
        opening = integrations.from_pretrained if how == "ours" else load
        model = opening(original, distributed_config=only_experts, dtype=torch.float32)
    shard = model.model.layers[0].mlp.experts.down_proj.to_local()
    assert isinstance(shard, QuantizedTensor) and len(shard) == 2
    expected = logits_and_gradient(load(original))
    for _ in range(2):
        assert_close(logits_and_gradient(model), expected, 1e-3)
    model.save_pretrained(again)
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["theirs", "ours", "fsdp"])
@pytest.mark.parametrize("make", [fp8_checkpoint, mxfp4_checkpoint])
def test_experts_that_are_sharded_over_ranks_run_and_are_all_saved(make, how, tmp_path):
    if how != "fsdp" and not hasattr(getattr(transformers, "DistributedConfig", None), "ep_size"):
        pytest.skip("this release of transformers shards experts in another way")
    original = make(tmp_path / "original", experts=4)
    paths = map(str, [original, tmp_path / "again", tmp_path / "store"])
    script = f"import sys; from {__name__} import on_each_rank; on_each_rank(*sys.argv[1:])"
    processes.on_ranks(2, "-c", script, *paths, how)
    assert_same_tensors(
        *(files.load_file(x / "model.safetensors") for x in (tmp_path / "again", original))
    )


# ---- New weights


def rolled(state):
    """Returns the experts' weights among the tensors, each moved to the next expert."""
    moved = torch.arange(5).roll(1)
    own = {name: x for name, x in state.items() if ".experts." in name and "bias" not in name}
    return {name: torch.cat([x[i : i + 1] for i in moved]) for name, x in own.items()}


def assign(model, new):
    for key, x in new.items():
        path, _, name = key.rpartition(".")
        setattr(model.get_submodule(path), name, torch.nn.Parameter(x, requires_grad=False))


def copy_into(tensors, new):
    for key, x in new.items():
        tensors[key].copy_(x)


def through_meta(model, new):
    state, buffers = model.state_dict() | new, copy.deepcopy(model.model.rotary_emb)
    model.to("meta").load_state_dict(state, assign=True)
    model.model.rotary_emb = buffers


IN_PLACE = {
    "load_state_dict": lambda model, new: model.load_state_dict(new, strict=False),
    "named_parameters": lambda model, new: copy_into(dict(model.named_parameters()), new),
    "state_dict": lambda model, new: copy_into(model.state_dict(), new),
}
UPDATES = IN_PLACE | {"assignment": assign, "meta": through_meta}


@pytest.mark.parametrize("form", ["packed", "dense", "codes and scales"])
@pytest.mark.parametrize("update", UPDATES)
def test_new_weights_run(checkpoint, update, form):
    model, expected = load(checkpoint), dequantized(checkpoint)
    expected.load_state_dict(dense := rolled(expected.state_dict()), strict=False)
    before, memory = model(TOKENS).logits, model.model.layers[0].mlp.experts.down_proj.packed
    states = {"packed": model.state_dict(), "codes and scales": packed.state_as_stored(model)}
    new = dense if form == "dense" else rolled(states[form])
    if form == "codes and scales" and update in ("named_parameters", "state_dict"):
        with pytest.raises((KeyError, TypeError), match=r"Use load_state_dict|_blocks"):
            UPDATES[update](model, new)
        return
    UPDATES[update](model, new)
    got, expected = model(TOKENS).logits, expected(TOKENS).logits
    is_rounded_again = form == "dense" and update in IN_PLACE
    assert (got - expected).norm() < (0.2 if is_rounded_again else 1e-3) * (
        before - expected
    ).norm()
    assert update not in IN_PLACE or model.model.layers[0].mlp.experts.down_proj.packed is memory


def test_functional_call_takes_other_weights_for_one_call(checkpoint):
    before = (model := load(checkpoint))(TOKENS).logits
    got = torch.func.functional_call(model, new := rolled(model.state_dict()), (TOKENS,)).logits
    assert model(TOKENS).logits.equal(before)
    model.load_state_dict(new, strict=False)
    assert model(TOKENS).logits.equal(got) and not got.allclose(before, atol=0.01)


@pytest.mark.gpu("portable")
@pytest.mark.parametrize("update", IN_PLACE)
def test_a_captured_graph_follows_new_weights(checkpoint, update):
    experts = (model := load(checkpoint, dtype=torch.bfloat16).cuda()).model.layers[0].mlp.experts
    x = torch.randn(7, model.config.hidden_size).to("cuda", torch.bfloat16)
    inputs = x, torch.randint(5, (7, 2)).cuda(), torch.rand(7, 2).cuda()
    with torch.no_grad():
        before = experts(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = experts(*inputs)
        IN_PLACE[update](model, rolled(model.state_dict()))
        graph.replay()
        assert y.equal(experts(*inputs)) and not y.equal(before)


def test_experts_that_get_our_hook_later_are_packed_once_and_saved(tmp_path, monkeypatch):
    """Their first call is interrupted, and then made by four threads at once."""
    folder = fp8_checkpoint(tmp_path / "original")
    expected, model = load(folder)(TOKENS).logits, load(folder, "eager")
    model.set_experts_implementation("cublas_grouped")
    pack = packed._packed
    interrupted = mock.Mock(wraps=pack, side_effect=[mock.DEFAULT, KeyboardInterrupt])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(packed, "_packed", interrupted)
        model(TOKENS)
    original = files.load_file(folder / "model.safetensors")
    model.save_pretrained(tmp_path / "interrupted")
    assert_same_tensors(files.load_file(tmp_path / "interrupted/model.safetensors"), original)

    monkeypatch.setattr(packed, "_packed", counted := mock.Mock(wraps=pack))
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda _: model(TOKENS).logits.allclose(expected), range(4)))
    assert counted.call_count == 3
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(files.load_file(tmp_path / "again/model.safetensors"), original)


def test_offloaded_experts_stay_offloaded(checkpoint, tmp_path):
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm", "model.layers.0"], "cpu")
    places |= {"model.rotary_emb": "cpu", "model.layers.1": "disk"}
    model = load(checkpoint, device_map=places, offload_folder=tmp_path / "offloaded")
    for _ in range(2):
        assert_close(model(TOKENS).logits, load(checkpoint)(TOKENS).logits, 1e-5)
    experts = model.model.layers[1].mlp.experts
    assert all(x.is_meta for x in (*experts.parameters(), *experts.buffers()))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="transformers runs it")
def test_packed_experts_compile_to_one_operator(checkpoint):
    experts, targets = load(checkpoint).model.layers[0].mlp.experts, []
    inputs = torch.randn(7, experts.config.hidden_size), torch.randint(5, (7, 2)), torch.rand(7, 2)

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    with torch.no_grad():
        expected = experts(*inputs)
        torch.compiler.reset()
        assert torch.compile(experts, fullgraph=True, backend=backend)(*inputs).equal(expected)
    assert [name for name in targets if "cublas_grouped" in name] == ["cublas_grouped.moe"]


def test_mxfp4_is_packed_only_when_asked(tmp_path, quantizers):
    folder = mxfp4_checkpoint(tmp_path)
    models = [load(folder, "eager"), dequantized(folder, "cublas_grouped")]
    quantizers["mxfp4"] = quantizers["mxfp4"].__base__
    integrations.register_transformers()
    for model in (*models, load(folder)):
        assert model.model.layers[0].mlp.experts.down_proj.requires_grad


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_another_implementation_dequantizes_packed_mxfp4(tmp_path, implementation):
    expected = (model := load(mxfp4_checkpoint(tmp_path)))(TOKENS).logits
    model.set_experts_implementation(implementation)
    assert_close(model(TOKENS).logits, expected, 1e-4)


# ---- FP8 experts by themselves. The kernels of transformers come from a hub, so a mock answers.


@pytest.fixture
def fp8_experts(monkeypatch):
    from transformers.integrations import finegrained_fp8 as fp8
    from transformers.integrations.moe import use_experts_implementation

    class Experts(fp8.FP8Experts):
        def forward(self, x, ids, weights):
            return "own loop", self.state_dict(keep_vars=True)

    registry = fp8.ALL_FP8_EXPERTS_FUNCTIONS
    names = {"auto", "grouped_mm"} & set(registry)
    monkeypatch.setattr(registry, "_local_mapping", dict.fromkeys(names, lambda *_: ("kernels",)))

    def make(block=(128, 128), scheme="dynamic", inner=128):
        config = transformers.Qwen3MoeConfig(
            hidden_size=160, moe_intermediate_size=inner, num_experts=3
        )
        config._experts_implementation = "cublas_grouped"
        experts = kind(config, block, scheme).requires_grad_(False)
        for parameter in experts.parameters():
            parameter.copy_(torch.rand(parameter.shape) - 0.4)
        return experts, torch.randn(7, 160), torch.randint(4, (7, 2)), torch.rand(7, 2)

    kind = use_experts_implementation(Experts, experts_interface=registry)
    return make


def by_definition(experts, x, ids, weights, matrix):
    first, second = matrix("gate_up_proj"), matrix("down_proj")
    each = [
        experts._apply_gate(x @ first[e].T) @ second[e].T * (weights * (ids == e)).sum(1, True)
        for e in range(3)
    ]
    return sum(each)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "float8_e8m0fnu", "uint8", "fp4"])
def test_each_kind_of_scale_is_read_and_given_back(fp8_experts, kind):
    (experts, *inputs), values = fp8_experts(scheme="static"), {}
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for name in "gate_up_proj", "down_proj":
        codes, grid = getattr(experts, name), getattr(experts, f"{name}_scale_inv").shape
        groups, n, k = codes.shape
        exponents = torch.randint(122, 127, (groups, n, k // 32) if kind == "fp4" else grid)
        scales = 2.0 ** (exponents - 127)
        if kind == "fp4":
            nibbles = torch.randint(16, codes.shape)
            codes = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).to(torch.uint8).view(torch.int8)
            values[name] = e2m1[nibbles] * scales.repeat_interleave(32, 2)
        else:
            each = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
            values[name] = codes.float() * each[:, :n, :k]
        scales = (exponents if kind == "uint8" else scales).to(
            getattr(torch, kind, torch.float8_e8m0fnu)
        )
        setattr(experts, name, torch.nn.Parameter(codes, False))
        setattr(experts, f"{name}_scale_inv", torch.nn.Parameter(scales, False))
    original = copy.deepcopy(experts.state_dict())
    assert_close(experts(*inputs), by_definition(experts, *inputs, values.get), 1e-4)
    assert isinstance(experts.down_proj, QuantizedTensor) and experts.down_proj_scale_inv is None

    experts.config._experts_implementation = "eager"
    _, seen = experts(*inputs)
    assert_same_tensors(seen, original)
    assert seen["down_proj"] is experts.down_proj and not list(experts.buffers())


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
@pytest.mark.parametrize("change", [{"block": None}, {"block": (128, 96)}, {"inner": 192}], ids=str)
def test_other_blocks_are_left_to_transformers(fp8_experts, scheme, change):
    experts, *inputs = fp8_experts(scheme=scheme, **change)
    _transformers._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert experts(*inputs)[0] == {"dynamic": "kernels", "static": "own loop"}[scheme]
    assert "with scales of" in str(caught[0].message)


def test_a_bad_scale_loses_nothing(fp8_experts):
    experts, *inputs = fp8_experts()
    experts.down_proj_scale_inv[1, 0, 0] = torch.inf
    original = copy.deepcopy(experts.state_dict())
    with pytest.raises(ValueError, match=r"scales\[1\] has NaN, Inf"):
        experts(*inputs)
    packed.unpack(experts)
    assert_same_tensors(experts.state_dict(), original)
