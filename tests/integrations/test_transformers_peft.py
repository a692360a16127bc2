"""PEFT's adapters on experts run on our layer, and give what they do without us."""

import copy

import pytest
from layers import assert_close

from cublas_grouped import integrations

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from integrations.test_transformers_models import last_experts, tiny  # noqa: E402
from integrations.test_transformers_quantized import (  # noqa: E402
    TOKENS,
    dequantized,
    fp8_checkpoint,
    load,
    mxfp4_checkpoint,
    quantizers,  # noqa: F401
)

BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def config(targets=BOTH, **options):
    settings = {"r": 3, "lora_alpha": 5, "init_lora_weights": False} | options
    return peft.LoraConfig(target_modules=["q_proj"], target_parameters=targets, **settings)


def with_adapter(model, targets=BOTH):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(targets))


def step(model, device="cpu"):
    model.zero_grad()
    (logits := model(TOKENS.to(device)).logits).cos().sum().backward()
    return logits, {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


@pytest.fixture
def never_merged(monkeypatch):
    """Gives a function after which PEFT cannot form a merged weight."""
    parametrize = torch.nn.utils.parametrize
    return lambda: monkeypatch.delattr(parametrize, "register_parametrization")


def pair(name="qwen", format=None):
    """Returns a model with our hook, and its dense twin on transformers' own code."""
    ours, stock = tiny(name, torch.float32), tiny(name, torch.float32)
    stock.set_experts_implementation("eager")
    ours.set_experts_implementation("cublas_grouped")
    if format:
        stock.load_state_dict(integrations.quantize_experts(ours, format).state_dict())
    return ours, stock


@pytest.mark.parametrize("targets", [BOTH, BOTH[1:]], ids=len)
@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("name", ["qwen", "gpt-oss"])
def test_a_step_has_the_gradients_of_stock_peft(name, format, targets, device, never_merged):
    ours, stock = (with_adapter(model, targets).to(device) for model in pair(name, format))
    expected = step(stock, device)
    never_merged()
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    got = step(ours.train(), device)
    assert len(got[1]) == 2 * 2 * (1 + len(targets))
    assert_close(got, expected, 1e-3)


@pytest.mark.parametrize("make", [fp8_checkpoint, mxfp4_checkpoint])
def test_experts_that_transformers_has_loaded_are_trained_and_saved(make, tmp_path, never_merged):
    folder = make(tmp_path / "original")
    expected = step(with_adapter(dequantized(folder)))
    never_merged()
    assert_close(step(ours := with_adapter(load(folder))), expected, 1e-3)
    ours.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(load(folder), tmp_path / "adapter")
    assert again(TOKENS).logits.equal(ours(TOKENS).logits)


@pytest.mark.parametrize("format", [None, "int4"])
def test_an_adapter_is_disabled_and_merged(format):
    ours, stock = pair(format=format)
    plain, ours = stock(TOKENS).logits, with_adapter(ours)
    adapted = ours(TOKENS).logits
    with ours.disable_adapter():
        assert_close(ours(TOKENS).logits, plain, 1e-4)
    assert not adapted.allclose(plain, atol=0.01)
    if not format:
        assert_close(copy.deepcopy(ours).merge_and_unload()(TOKENS).logits, adapted, 1e-4)
        return
    with pytest.raises(RuntimeError, match="cannot write into quantized weights"):
        last_experts(ours.get_base_model()).merge()
    assert ours(TOKENS).logits.equal(adapted)


@pytest.mark.parametrize("format", [None, "int4"])
def test_several_active_adapters_are_left_to_peft_or_refused(format):
    models = [with_adapter(model) for model in pair(format=format)]
    for model in models:
        try:
            torch.manual_seed(2)
            model.add_adapter("other", config())
        except ValueError as reason:
            pytest.skip(f"this release of PEFT takes only one: {reason}")
        model.base_model.set_adapter(["default", "other"])
    if format:
        with pytest.raises(ValueError, match="several active adapters on packed experts"):
            models[0](TOKENS)
    else:
        assert_close(*(model(TOKENS).logits for model in models), 1e-4)


def test_experts_that_we_leave_to_transformers_keep_their_adapter():
    ours, stock = pair()
    last_experts(ours).register_buffer("unknown", torch.ones(1))
    with pytest.warns(UserWarning, match="unknown"):
        assert_close(step(with_adapter(ours)), step(with_adapter(stock)), 1e-3)
