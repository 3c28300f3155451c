"""The stand-in pair: a real, weak vision-language model for machines without CLIP's weights.

    python tests/stand_in.py FOLDER

writes it as an open_clip folder, for `backbone=open_clip:FOLDER`. It joins an ImageNet ViT and a
sentence encoder by a projection that is fitted to the ViT's own classifier. No image is used.
"""

import json
import math
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

from domainbed_csvpt.backbones.from_hf import convert

VIT = "google/vit-base-patch16-224"
SENTENCES = "sentence-transformers/all-MiniLM-L6-v2"
RIDGE = 30
TEMPERATURE = 100
CONFIG = {
    "model_cfg": {
        "embed_dim": 768,
        "custom_text": True,
        "vision_cfg": {
            "image_size": 224,
            "timm_model_name": "vit_base_patch16_224",
            "timm_pool": "token",
            "timm_proj": "none",
        },
        "text_cfg": {
            "hf_model_name": SENTENCES,
            "hf_tokenizer_name": SENTENCES,
            "hf_pooler_type": "mean_pooler",
            "hf_proj_type": "linear",
        },
    },
    "preprocess_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3},
}


@torch.no_grad()
def write_stand_in(folder):
    vit = load_file(hf_hub_download(VIT, "model.safetensors"))
    labels = json.loads(Path(hf_hub_download(VIT, "config.json")).read_bytes())["id2label"]
    texts = [f"a photo of a {labels[str(i)].split(',')[0]}" for i in range(len(labels))]
    tokenizer = AutoTokenizer.from_pretrained(SENTENCES)
    encoder = AutoModel.from_pretrained(SENTENCES, add_pooling_layer=False).eval()
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    mask = tokens["attention_mask"][..., None]
    pooled = (encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)
    centre, rows = pooled.mean(0), vit["classifier.weight"].double()
    x, y = (pooled - centre).double(), F.normalize(rows - rows.mean(0), dim=1)
    projection = torch.linalg.solve(x.T @ x + RIDGE * torch.eye(x.shape[1]), x.T @ y)
    encoder.encoder.layer[-1].output.LayerNorm.bias -= centre

    state = {f"visual.trunk.{name}": tensor for name, tensor in convert(vit).items()}
    state |= {f"text.transformer.{name}": tensor for name, tensor in encoder.state_dict().items()}
    state["text.proj.weight"] = projection.T.float().contiguous()
    state["logit_scale"] = torch.tensor(math.log(TEMPERATURE))
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save_pretrained(folder)
    save_file(state, folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps(CONFIG, indent=2))
    return f"open_clip:{folder}"


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    print(f"backbone={write_stand_in(Path(sys.argv[1]))}")
