"""Real transformers modules, against their own eager code. CI runs this on three releases."""

import gc
import inspect
import re
import warnings
import weakref
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from experts import activated
from layers import assert_close, step

import cublas_grouped as cg
from cublas_grouped import integrations

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "intermediate_size": 24, "num_experts_per_tok": 2}
MODELS = {
    "Mixtral": {"num_local_experts": 6},
    "Qwen3Moe": {"num_experts": 40, "moe_intermediate_size": 20},
    "GptOss": {"num_local_experts": 6, "head_dim": 8},
}
MIXTRAL = "transformers.models.mixtral.modeling_mixtral", "MixtralExperts"
GPT_OSS = "transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts"


def language_model(name, device):
    integrations.register_transformers()
    config = getattr(transformers, f"{name}Config")(**SMALL, **MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation="cublas_grouped"
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)  # biases too
    return model.to(device)


@pytest.mark.parametrize("name", MODELS)
def test_language_models(device, name, products):
    model, tokens = language_model(name, device), torch.randint(50, (2, 9), device=device)
    ours = step(model, tokens)
    assert "moe" in products and products.count("moe_gradient") == 2  # one for each layer
    products.clear()
    model.set_experts_implementation("eager")
    assert_close(ours, step(model, tokens), 2e-4)
    assert not products


@pytest.mark.parametrize("name", MODELS)
def test_experts_of_another_rank(device, name, products):
    model = language_model(name, device).double()
    experts = model.model.layers[0].mlp.experts
    x, weights = (torch.randn(30, n, device=device).double().requires_grad_() for n in (32, 2))
    ids = torch.rand(30, experts.num_experts, device=device).topk(2).indices
    is_away = torch.rand(30, 2, device=device) < 0.4
    ours = step(experts, x, ids.masked_fill(is_away, experts.num_experts), weights)
    assert products

    def eager(x, weights):
        return experts(x, ids, weights * ~is_away)

    eager.parameters = experts.parameters
    model.set_experts_implementation("eager")
    assert_close(ours, step(eager, x, weights))


def test_experts_without_a_gate_under_autocast_and_compile(device, products):
    moe = pytest.importorskip("transformers.integrations.moe")
    integrations.register_transformers()

    @moe.use_experts_implementation(has_gate=False, has_bias=True)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, torch.nn.Sigmoid()
            for name, shape in ("up_proj", (3, 16, 8)), ("down_proj", (3, 8, 16)):
                setattr(self, name, torch.nn.Parameter(torch.randn(shape)))
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(shape[:2])))

    class Config:
        _experts_implementation = "batched_mm"

    experts = Experts(Config).to(device)
    inputs = [torch.randn(10, 8).requires_grad_(), torch.randint(3, (10, 2)), torch.rand(10, 2)]
    inputs = [x.to(device) for x in inputs]
    expected = step(experts, *inputs)
    Config._experts_implementation = "cublas_grouped"
    assert_close(step(experts, *inputs), expected, 1e-4)
    assert products
    assert_close(
        step(torch.compile(experts, fullgraph=True, backend="aot_eager"), *inputs), expected, 1e-4
    )
    with torch.autocast(device, torch.bfloat16):
        assert_close(experts(*inputs), expected[0], 0.2)


def experts_classes():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        pattern = r"^@use_experts_implementation\b.*\n(?:@.*\n)*class (\w+)"
        for name in re.findall(pattern, path.read_text(), re.MULTILINE):
            yield pytest.param(f"transformers.models.{path.parent.name}.{path.stem}", name, id=name)


class TinyConfig:
    """Answers for any model. Its limit is low enough to clamp."""

    _experts_implementation = "eager"
    moe_latent_size, limit_after_act, post_norm_eps, rms_norm_eps = None, True, 1e-6, 1e-6
    mlp_gate_softcap = mlp_up_softcap = 1.0
    swiglu_alpha, swiglu_limit, swiglu_limits = 1.702, 1.0, (1.0,)

    def __getattr__(self, name):
        if name.endswith("experts"):
            return 4
        if name.endswith(("_act", "_activation")):
            return "silu"
        if name.endswith("_size"):
            return 24 if re.search("intermediate|ffn", name) else 16
        raise AttributeError(name)


def built(module, name, config):
    kind = getattr(import_module(module), name)
    return kind(config, *[0] * ("layer_idx" in inspect.signature(kind.__init__).parameters))


def filled(experts):
    """With inputs for it."""
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter.requires_grad_(), std=0.5)
    x, weights = (torch.randn(9, width).requires_grad_() for width in (16, 2))
    return experts, x, torch.rand(9, 4).topk(2).indices, weights


def with_our_hook(config, run):
    """What `run` gives, twice over, and the warnings."""
    integrations.register_transformers()
    config._experts_implementation = "cublas_grouped"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
        return run(), [
            str(each.message) for each in caught if "cublas_grouped" in str(each.message)
        ]


@pytest.mark.parametrize(("module", "name"), list(experts_classes()))
def test_every_experts_class(module, name, products):
    experts, *inputs = filled(built(module, name, config := TinyConfig()))
    expected = step(experts, *inputs)
    got, said = with_our_hook(config, lambda: step(experts, *inputs))
    assert_close(got, expected, 1e-4)
    has_norm = getattr(experts, "has_post_expert_norm", False)
    assert bool(products) != has_norm and len(said) == has_norm


@pytest.mark.parametrize(
    "part", ["down_proj_scale_inv", "down_proj_blocks", "norm", "_apply_bonus", "has_bonus"]
)
def test_an_unknown_part_is_left_to_transformers(part, products, monkeypatch):
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    integrations.register_transformers()
    from cublas_grouped.integrations import _transformers

    members = {part: lambda self, x: x} if part == "_apply_bonus" else {}
    experts, *inputs = filled(type("Later", (MixtralExperts,), members)(config := TinyConfig()))
    monkeypatch.setitem(_transformers.modules._OTHER_FLAGS, "has_bonus", False)
    parts = {"norm": torch.nn.Tanh(), "has_bonus": True}
    if part not in members:
        setattr(experts, part, parts.get(part, torch.nn.Parameter(torch.ones(1))))
    expected = experts(*inputs)
    got, (said,) = with_our_hook(config, lambda: experts(*inputs))
    assert_close(got, expected, 1e-4)
    assert part in said and not products


@pytest.mark.parametrize(
    "name", sorted(import_module("transformers.activations").ACT2CLS.keys() - {"xielu", "prelu"})
)
def test_each_activation_of_transformers(name):
    config = TinyConfig()
    config.hidden_act = name
    experts, *inputs = filled(built(*MIXTRAL, config).double())
    inputs = [x.double() if x.is_floating_point() else x for x in inputs]
    expected = step(experts, *inputs)
    assert_close(with_our_hook(config, lambda: step(experts, *inputs))[0], expected)


@pytest.mark.parametrize("change", ["nothing", "hook", "forward", "gate"])
def test_an_activation_is_replaced_only_as_transformers_made_it(change):
    experts, *inputs = filled(built(*MIXTRAL, config := TinyConfig()))
    if change == "hook":
        experts.act_fn.register_forward_hook(lambda module, x, y: 2 * y)
    if change == "forward":
        experts.act_fn.forward = torch.tanh
    if change == "gate":
        experts._apply_gate = lambda h: h[:, :24]
    config._experts_implementation = "batched_mm"
    expected = experts(*inputs)
    assert_close(with_our_hook(config, lambda: experts(*inputs))[0], expected, 1e-4)
    assert callable(integrations._transformers.activation_of(experts)) == (change != "nothing")


class Silu(torch.nn.Module):
    """Stands in for the hub's layer of that name, which needs a GPU and a download."""

    def forward(self, x):
        return x * x.sigmoid()


@pytest.mark.parametrize("source", ["kernels-community/activation", "other/activation", "replaced"])
def test_an_activation_with_the_hubs_own_kernel_is_still_fused(source):
    kernels = pytest.importorskip("kernels", "0.19")
    from kernels._internals.layer.layer import _replace_forward

    experts, *inputs = filled(built(*MIXTRAL, config := TinyConfig()))
    name = source if "/" in source else "kernels-community/activation"
    repository = kernels.LayerRepository(repo_id=name, layer_name="Silu", version=2)
    _replace_forward(experts.act_fn, Silu, repo=repository)
    if source == "replaced":
        experts.act_fn.forward = torch.tanh
    is_fused = not callable(integrations._transformers.activation_of(experts))
    assert is_fused == source.startswith("kernels")

    expected = experts(*inputs)
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=torch.__version__ >= "2.11", backend="eager")
    assert_close(with_our_hook(config, lambda: compiled(*inputs))[0], expected, 1e-4)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="transformers runs it")
@pytest.mark.parametrize("kind", [MIXTRAL, GPT_OSS], ids=lambda kind: kind[1])
def test_a_known_activation_compiles_to_one_operator(kind):
    experts, *inputs = filled(built(*kind, config := TinyConfig()))
    expected, targets = experts(*inputs), []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    with torch.no_grad():
        compiled = torch.compile(experts, fullgraph=True, backend=backend)
        assert_close(with_our_hook(config, lambda: compiled(*inputs))[0], expected, 1e-4)
    assert [name for name in targets if "cublas_grouped" in name] == ["cublas_grouped.moe"]


def own_gates():
    for each in experts_classes():
        source = Path(transformers.__file__).parent.parent / each.values[0].replace(".", "/")
        if "def _apply_gate" in source.with_suffix(".py").read_text():
            yield each


@pytest.mark.parametrize("limit", [1.0, 7, 30.0])
@pytest.mark.parametrize(("module", "name"), list(own_gates()))
def test_a_models_own_gate_is_fused_if_it_is_an_activation(module, name, limit):
    config = TinyConfig()
    config.swiglu_limit, config.swiglu_limits = limit, (limit,)
    experts = built(module, name, config)
    integrations.register_transformers()
    found = integrations._transformers.activation_of(experts)
    if name.startswith("Inkling2"):  # which has soft caps
        assert found == experts._apply_gate
    else:
        h = torch.randn(50, 48, dtype=torch.float64) * limit
        ours = torch.tensor(np.array([activated(row, found) for row in h.numpy()]))
        torch.testing.assert_close(ours, experts._apply_gate(h), rtol=1e-6, atol=1e-6)


GATES = {
    "a far limit": "(lambda g, u: F.silu(g.clamp(max=5000)) * u)(*h.chunk(2, -1))",
    "a lower limit": "(lambda g, u: F.silu(g) * u.clamp(min=-self.limit))(*h.chunk(2, -1))",
    "a small scale": "(lambda g, u: F.silu(g) * u * 1.0001)(*h.chunk(2, -1))",
    "swapped halves": "(lambda u, g: F.silu(g) * u)(*h.chunk(2, -1))",
    "a fixed width": "F.silu(h[:, :24]) * h[:, 24:]",
    "a part": "(lambda g, u: F.silu(g) * u)(*h.chunk(2, -1)) * len(self.down_proj) / 4",
    "an optional setting": "F.silu(h[:, :2]) * h[:, 2:] * getattr(self, 'limit', 1)",
    "not transformers'": "(lambda g, u: F.silu(g) * u)(*h.chunk(2, -1))",
}


@pytest.mark.parametrize("change", GATES)
def test_a_gate_that_only_resembles_an_activation_is_called(change):
    home = "user" if change == "not transformers'" else "transformers.models.later"
    gate = eval(f"lambda self, h: {GATES[change]}", {"__name__": home, "F": torch.nn.functional})
    kind = type("Later", (getattr(import_module(MIXTRAL[0]), MIXTRAL[1]),), {"_apply_gate": gate})
    experts = kind(TinyConfig())
    experts.limit = 3.0
    integrations.register_transformers()
    assert integrations._transformers.activation_of(experts) == experts._apply_gate


@pytest.mark.skipif(torch.__version__ < "2.11", reason="transformers runs it")
@pytest.mark.slow
def test_a_fused_gate_follows_its_settings(products):
    config = TinyConfig()
    experts, *inputs = filled(built(*GPT_OSS, config))
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    for experts.limit in 1.0, 0.25, 0.5:
        config._experts_implementation = "eager"
        expected = step(experts, *inputs)
        for run in experts, compiled:
            assert_close(with_our_hook(config, partial(step, run, *inputs))[0], expected, 1e-4)
    assert products


@pytest.mark.parametrize(
    ("model", "activation"),
    [
        ("mixtral", "swiglu"),
        ("gpt_oss", cg.Activation(interleaved=True, alpha=1.702, limit=1, shift=1)),
        ("deepseek_v4", cg.Activation(limit=1)),
        ("step3p7", cg.Activation(limit=1, limit_after=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_moe_is_a_models_own_experts(model, activation):
    found = [each.values for each in experts_classes() if each.values[0].endswith(f"_{model}")]
    if not found:
        pytest.skip(f"this release has no {model}")
    experts, *inputs = filled(built(*found[0], TinyConfig()))
    experts.limit = 1.0

    def ours(x, ids, weights):
        options = {"activation": activation, "trans_b": not experts.is_transposed}
        if experts.has_bias:
            options |= {"bias_in": experts.gate_up_proj_bias, "bias_out": experts.down_proj_bias}
        return cg.moe(x, experts.gate_up_proj, experts.down_proj, ids, weights, **options)

    ours.parameters = experts.parameters
    assert_close(step(ours, *inputs), step(experts, *inputs), 1e-4)


@pytest.mark.parametrize("has_unknown_part", [False, True])
def test_the_classes_of_a_parametrization_are_not_kept(has_unknown_part):
    """PEFT's `target_parameters` registers one in each step, which makes a new class."""
    experts, *inputs = filled(built(*MIXTRAL, config := TinyConfig()))
    parametrize, classes = torch.nn.utils.parametrize, weakref.WeakSet()
    if has_unknown_part:
        experts.register_buffer("other", torch.ones(1))

    def adapted_step():
        parametrize.register_parametrization(experts, "down_proj", torch.nn.Identity())
        classes.add(type(experts))
        experts(*inputs)
        parametrize.remove_parametrizations(experts, "down_proj", leave_parametrized=False)

    _, said = with_our_hook(config, lambda: [adapted_step() for _ in range(10)])
    gc.collect()
    assert not classes and len(said) == has_unknown_part
