"""The paper's equations, one image and one prompt at a time, with no hook and none of our code."""

import torch


def naive_features(model, images, common, generator, first=0):
    return torch.stack([_one_image(model, image, common, generator, first) for image in images])


def _one_image(model, image, common, generator, first):
    is_clip = hasattr(model, "conv1")
    context = _embed_clip(model, image) if is_clip else _embed_timm(model, image)  # (2)
    blocks = model.transformer.resblocks if is_clip else model.blocks
    shape = (common if common is not None else generator).shape
    prompts = None
    for block in blocks[:first]:
        context = block(context[None])[0]
    for layer, block in enumerate(blocks[first:]):
        if layer < shape[0]:  # deep: the last layer's prompt outputs are discarded, (10)
            rows = []
            for i in range(shape[1]):
                prompt = torch.zeros_like(context[0])
                if generator is not None:
                    for j, token in enumerate(context):
                        prompt = prompt + generator[layer, i, j] * token  # (7)
                if common is not None:
                    prompt = prompt + common[layer, i]  # (8)
                rows.append(prompt)
            prompts = torch.stack(rows)
        output = block(torch.cat([context, prompts])[None])[0]  # (9)
        context, prompts = output[: len(context)], output[len(context) :]
    return model.ln_post(context[0]) @ model.proj if is_clip else model.norm(context[0])


def _embed_clip(model, image):
    patches = model.conv1(image[None])[0].flatten(1).T
    tokens = torch.cat([model.class_embedding[None], patches]) + model.positional_embedding
    return model.ln_pre(tokens)


def _embed_timm(model, image):
    patches = model.patch_embed.proj(image[None])[0].flatten(1).T
    registers = [] if model.reg_token is None else [model.reg_token[0]]
    return torch.cat([model.cls_token[0], *registers, patches]) + model.pos_embed[0]
