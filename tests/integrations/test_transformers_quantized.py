"""Tiny FP8 and MXFP4 checkpoints, which transformers loads for us and also dequantizes itself."""

import copy
import json
import warnings

import processes
import pytest
from layers import assert_close

from cublas_grouped import integrations

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
accelerate, files = pytest.importorskip("accelerate"), pytest.importorskip("safetensors.torch")

from cublas_grouped.integrations import _transformers  # noqa: E402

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


def mxfp4_checkpoint(folder):
    def quantize(name, x):
        shape = len(x), x.shape[2], x.shape[1] // 32
        return {
            f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
            f"{name}_scales": torch.randint(121, 125, shape, dtype=torch.uint8),
        }

    config = transformers.GptOssConfig(
        **SMALL, hidden_size=64, intermediate_size=96, num_local_experts=5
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
    return sum(x.nbytes for x in (*experts.parameters(), *experts.buffers()))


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
    assert products.count("moe") == 2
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


ON_EACH_RANK = """
import sys, torch, torch.distributed.tensor, transformers
from integrations.test_transformers_quantized import TOKENS, integrations, load
transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING["fp8"].validate_environment = lambda *_, **k: 0
integrations.register_transformers()
original, again, store, rank = sys.argv[1:]
torch.distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)

def gathered_as_bytes(x):  # gloo has no FP8
    as_bytes = DTensor.from_local(x.to_local().view(torch.uint8), x.device_mesh, x.placements)
    return full_tensor(as_bytes).view(x.dtype)

DTensor = torch.distributed.tensor.DTensor
full_tensor, DTensor.full_tensor = DTensor.full_tensor, gathered_as_bytes

only_experts = transformers.DistributedConfig(tp_size=2, tp_plan={}, ep_size=2)
model = load(original, distributed_config=only_experts)
expected = load(original)(TOKENS).logits
for _ in range(2):
    torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-3, rtol=0)
model.save_pretrained(again)
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(
    not hasattr(getattr(transformers, "DistributedConfig", None), "ep_size"),
    reason="this release of transformers shards experts in another way",
)
def test_experts_that_are_sharded_over_ranks_are_all_saved(tmp_path):
    original = fp8_checkpoint(tmp_path / "original", experts=2)
    paths = map(str, [original, tmp_path / "again", tmp_path / "store"])
    arguments, environment = ["-c", ON_EACH_RANK, *paths], {"CUDA_VISIBLE_DEVICES": ""}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    ranks = [
        processes.start(*arguments, rank, RANK=rank, LOCAL_RANK=rank, **environment)
        for rank in "01"
    ]
    for rank in ranks:
        processes.output_of(rank)
    saved, given = (
        files.load_file(x / "model.safetensors") for x in (tmp_path / "again", original)
    )
    assert sum(".experts." in name for name in saved) == 24
    assert_same_tensors(saved, given)


def test_a_state_dict_replaces_packed_weights(checkpoint):
    before = (model := load(checkpoint))(TOKENS).logits
    state = copy.deepcopy(model.state_dict())
    theirs = {name: x for name, x in state.items() if ".experts." in name and "bias" not in name}
    assert not model.load_state_dict({name: x.roll(1, 0) for name, x in theirs.items()}, False)[1]
    assert not model(TOKENS).logits.allclose(before, atol=0.01)
    assert set(model.load_state_dict({}, strict=False).missing_keys) == set(state)
    model.load_state_dict(state)
    assert model(TOKENS).logits.equal(before)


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
        expected = torch.compile(experts, backend="eager")(*inputs)  # which packs FP8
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


def test_packed_mxfp4_refuses_another_implementation(tmp_path):
    (model := load(mxfp4_checkpoint(tmp_path))).set_experts_implementation("eager")
    with pytest.raises(ValueError, match="Load the model again"):
        model(TOKENS)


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
    assert experts.down_proj is None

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
    assert_same_tensors(experts.state_dict(), original)
