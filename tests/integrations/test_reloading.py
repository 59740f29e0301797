"""Packed models save and load by the own calls of sentence-transformers and diffusers."""

import pytest
import torch
from checkpoint_fixtures import (
    assert_same_state,
    command,
    edit_tensors,
    packed_layers,
    tiny_model,
    tiny_tokenizer,
)
from examples import fenced

import bitlinear


def sentence_transformer(folder):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    tiny_model("Bert", head="Model").save_pretrained(folder)
    tiny_tokenizer(pad_token="w0").save_pretrained(folder)
    parts = [modules.Transformer(str(folder)), modules.Pooling(64), modules.Dense(64, 48)]
    return library.SentenceTransformer(modules=parts, device="cpu")


@pytest.mark.parametrize("options", [{}, {"rotate": True, "embeddings": "int8"}])
def test_a_sentence_transformer(tmp_path, options):
    model, texts = sentence_transformer(tmp_path / "bert"), ["w3 w4 w9", "w5"]
    model.save(str(tmp_path / "float"), create_model_card=False)
    original = model.encode(texts, convert_to_tensor=True)
    bitlinear.convert(model, activations="int8", **options)
    assert "2.linear" in packed_layers(model)
    model.save(str(tmp_path / "packed"), create_model_card=False)
    loaded = type(model)(str(tmp_path / "packed"), device="cpu")
    assert_same_state(loaded, model)
    assert (loaded.encode(texts) == model.encode(texts)).all()

    assert command("pack", tmp_path / "float", tmp_path / "packed", "--force") == 0
    loaded = type(model)(str(tmp_path / "packed"), device="cpu")
    assert len(packed_layers(loaded)) == 7
    assert (
        torch.cosine_similarity(loaded.encode(texts, convert_to_tensor=True), original).min() > 0.98
    )


def run_recipe(library):
    (recipe,) = (text for text in fenced("docs/integrations.md", "python") if library in text)
    exec(recipe, names := {})
    return names


def test_the_documented_sentence_transformer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stand_in = sentence_transformer(tmp_path / "bert")
    stand_in.save("sentence-transformers/all-MiniLM-L6-v2", create_model_card=False)
    assert len(packed_layers(run_recipe("sentence_transformers")["encoder"])) == 8


def unet():
    return pytest.importorskip("diffusers").UNet2DModel(
        sample_size=8,
        block_out_channels=(32,),
        down_block_types=("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",),
        layers_per_block=1,
    )


@pytest.mark.parametrize("saving", [{}, {"max_shard_size": "100KB", "variant": "small"}])
def test_a_diffusers_model(tmp_path, device, saving):
    model = unet().eval()
    bitlinear.convert(model, rotate=bool(saving))
    model.save_pretrained(tmp_path, **saving)
    variant = saving.get("variant")
    assert_same_state(type(model).from_pretrained(tmp_path, variant=variant), model)
    options = {"torch_dtype": torch.bfloat16, "device_map": {"": device}}
    loaded = type(model).from_pretrained(tmp_path, variant=variant, **options)
    assert_same_state(loaded, model.to(device, torch.bfloat16))
    assert loaded.float().dtype == torch.float32

    bitlinear.dequantize(loaded).save_pretrained(tmp_path / "float")
    assert "bitlinear" not in (tmp_path / "float/config.json").read_text()
    assert_same_state(type(model).from_pretrained(tmp_path / "float").to(device), loaded)


def test_the_documented_pipeline(tmp_path, monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    pipeline = diffusers.DDPMPipeline(unet().eval(), diffusers.DDPMScheduler())
    monkeypatch.chdir(tmp_path)
    pipeline.save_pretrained("float-pipeline")
    bitlinear.convert(pipeline.unet)
    loaded = run_recipe("diffusers")["pipeline"]
    images = [
        each(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images
        for each in (pipeline, loaded)
    ]
    assert packed_layers(loaded.unet) and (images[0] == images[1]).all()

    folder, name = tmp_path / "packed-pipeline/unet", "diffusion_pytorch_model.safetensors"
    (folder / name).rename(folder / "model.safetensors")
    edit_tensors(folder, lambda tensors: tensors.pop("conv_in.bias"))
    (folder / "model.safetensors").rename(folder / name)
    with pytest.raises(ValueError, match=r"lacks.*conv_in\.bias"):
        diffusers.DiffusionPipeline.from_pretrained("packed-pipeline")
